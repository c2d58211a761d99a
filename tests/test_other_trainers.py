"""A key of another trainer that changes what is learned is honoured or refused, never ignored."""

import dataclasses
import re

import pytest
import trl
import yaml
from transformers.training_args import OptimizerNames
from trl.experimental.orpo import ORPOConfig

from mlxtune import Config, InputError
from mlxtune.commands.arguments import config_for_inference
from mlxtune.commands.table import parse
from mlxtune.config import load_config
from mlxtune.config.flags import read_flags
from mlxtune.session.optimizer import build_optimizer


@pytest.fixture
def read(tmp_path):
    def load(lines, *flags):
        path = tmp_path / "run.yaml"
        path.write_text(lines.replace("; ", "\n"))
        return load_config(path, read_flags(parse(["lora", *flags])))

    return load


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("stage: kto; pref_beta: 0.3", {"objective": "kto", "beta": 0.3}),
        ("stage: kto; kto_rejected_weight: 2", {"objective": "kto", "undesirable_weight": 2}),
        ("stage: dpo; pref_loss: sigmoid; pref_ftx: 0", {"objective": "dpo"}),
        ("stage: dpo; pref_loss: orpo", {"objective": "orpo"}),
        ("stage: dpo; pref_loss: simpo; simpo_gamma: 1", {"objective": "simpo", "simpo_gamma": 1}),
        ("stage: pt; pref_beta: 0.3", {}),
        ("stage: DPO; objective: dpo", {"objective": "dpo"}),
        ("rlhf_type: orpo; train_type: dora", {"objective": "orpo", "fine_tune_type": "dora"}),
        ("train_mode: grpo; group_size: 4", {"objective": "grpo", "num_generations": 4}),
        ("train-mode: dpo; dpo_cpo_loss_type: sigmoid; delta: 50", {"objective": "dpo"}),
        ("training_method: kto", {"objective": "kto"}),
        ("task: llm-orpo", {"objective": "orpo"}),
        ("task: summaries; notes: dpo; temperature: 0.7; min_p: 0.1", {}),
        (
            "rl: grpo; trl: {beta: 0.04, reward_funcs: [json], use_vllm: true}",
            {"objective": "grpo", "beta": 0.04, "rewards": ["json"]},
        ),
        ("objective: dpo; loss_type: [sigmoid]; label_smoothing: 0", {"objective": "dpo"}),
        ("loss_type: nll; adam_beta1: 0.9; adam_epsilon: 1e-8; eval_accumulation_steps: 2", {}),
        ("finetuning_type: lora; use_dora: true; lora_target: all", {"fine_tune_type": "dora"}),
        ("lora_target: q_proj,v_proj", {"lora_parameters": {"keys": ["q_proj", "v_proj"]}}),
        ("completion_only_loss: false; assistant_only_loss: true", {"train_on": "assistant"}),
        ("lr: 1e-4; learning_rate: 0.0001", {"learning_rate": 1e-4}),
        ("lora_layers: 4; num_layers: 8", {"num_layers": 8}),
    ],
)
def test_keys_that_are_honoured(read, written, meant):
    assert read(written).model_dump() == Config.model_validate(meant).model_dump()


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("seed: 1; stage: ppo", "run.yaml:2: stage: ppo is not supported.*dpo, orpo, simpo, kto"),
        ("rlhf_type: cpo", "rlhf_type: cpo is not supported"),
        ("rl: simpo; cpo_alpha: 1", "run.yaml:2: cpo_alpha: 1 is not supported"),
        ("rl: ipo", "rl: ipo is not supported"),
        ("algorithm: rloo", "algorithm: rloo is not supported"),
        ("objective: sft; stage: kto", "run.yaml:2: stage .* objective: kto.*Keep one"),
        ("stage: dpo; pref_loss: hinge", "run.yaml:2: pref_loss: hinge .* sigmoid"),
        ("objective: dpo; loss_type: ipo", "run.yaml:2: loss_type: ipo .* sigmoid"),
        ("objective: dpo; loss_type: [sigmoid, sft]", "loss_type"),
        ("objective: kto; loss_type: apo_zero_unpaired", "loss_type: apo_zero_unpaired"),
        ("loss_type: dft", "loss_type: dft"),
        ("loss_type: sigmoid", "Write objective: dpo"),
        ("rl: dpo; trl:;   beta: 0.2;   loss_type: hinge", "run.yaml:4: loss_type: hinge"),
        ("stage: dpo; dpo_label_smoothing: 0.1", "dpo_label_smoothing: 0.1 is not supported"),
        ("rlhf_type: dpo; rpo_alpha: 1.0", "rpo_alpha"),
        ("stage: dpo; ref_model: other", "resume_adapter_file"),
        ("adapter_name_or_path: saves/sft", "resume_adapter_file"),
        ("seed: 1; rewards: number", "run.yaml:2: rewards .* Write objective: grpo"),
        ("objective: dpo; teacher: big", "Write objective: distill"),
        ("undesirable_weight: 2", "Write objective: kto"),
        ("beta: 0.1", "Write objective: dpo, orpo, simpo, kto"),
        ("training_args: {loss_type: ipo}", "training_args.*loss_type.*without indentation"),
        ("task_type: seq_cls", "task_type: seq_cls is not supported"),
        ("lora_parameters: {use_rslora: true}", "use_rslora, without indentation"),
        ("lr: 1e-4; learning_rate: 1e-5", "run.yaml:1: lr .* learning_rate.*Keep one"),
    ],
)
def test_keys_that_are_refused(read, written, message):
    with pytest.raises(InputError, match=message):
        read(written)


def test_flags_name_the_method_too_and_may_set_the_files_aside(read):
    assert read("iters: 3", "--stage", "dpo", "--label-smoothing", "0").objective == "dpo"
    assert read("objective: grpo; rewards: number", "--objective", "sft").rewards is None
    assert read("per_device_train_batch_size: 16", "--objective", "grpo").batch_size == 2
    with pytest.raises(InputError, match="--loss-type: loss_type: ipo"):
        read("objective: dpo", "--loss-type", "ipo")


def test_the_flags_of_eval_are_judged_by_the_runs_objective(tmp_path):
    (tmp_path / "adapter_config.json").write_text(
        '{"mlxtune_format_version": 1, "objective": "distill"}'
    )
    arguments = parse(["eval", str(tmp_path), "--teacher", "moved", "--rewards", "exact"])
    config = config_for_inference(arguments)
    assert (config.teacher, config.rewards) == ("moved", None)
    assert not config.trains
    assert not config.test


# The fields of TRL's configs that leave its loss alone, or that only tune a loss that is refused.
HARMLESS = re.compile(
    r"vllm|log_|pad|precompute|offloading|dataset_|init_kwargs|continuous_batching|_eval$|eval_pack"
    r"|ds3|cache_impl|paged|to_print|encoder_decoder|packing_strategy|fp32|max_tool|discopop|sapo"
    r"|vespo|ref_model_|f_alpha|entropy_(coef_|target)|shuffle_dataset|generation_batch_size"
    r"|steps_per_generation|trust_remote_code|chat_template|remove_unused|sampling_str"
    r"|max_completion_length"
)
TRL = {"sft": trl.SFTConfig, "dpo": trl.DPOConfig, "kto": trl.KTOConfig, "grpo": trl.GRPOConfig}
TRL["orpo"] = ORPOConfig


@pytest.mark.parametrize("objective", TRL)
def test_trls_defaults_are_accepted_and_no_change_to_its_loss_is_ignored(objective):
    own = TRL[objective].__annotations__
    defaults = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(TRL[objective])
        if field.name in own and not HARMLESS.search(field.name)
    }
    plain, ignored = load_config(defaults | {"objective": objective}), []
    for name, default in defaults.items():
        other = not default if isinstance(default, bool) else 0.37
        try:
            if load_config(defaults | {"objective": objective, name: other}) == plain:
                ignored.append(name)
        except InputError:
            pass
    assert not ignored


def test_all_of_transformers_names_for_adamw_mean_torchs():
    names = [each.value for each in OptimizerNames if re.match("(paged_)?adamw", each.value)]
    assert {load_config({"optim": name}).optimizer for name in names} == {"adamw_torch"}
    assert load_config({"optimizer": "adamw"}).optimizer == "adamw"


@pytest.mark.parametrize("named", [{}, {"optim": "adamw_8bit"}, {"optimizer": "adam"}], ids=str)
def test_the_advice_for_adams_arguments_works_as_printed(named):
    with pytest.raises(InputError) as refusal:
        load_config(named | {"adam_beta2": 0.95, "adam_epsilon": 1e-6})
    advice = re.search(r"Write (.*) in", str(refusal.value))[1].replace(" and ", "\n")
    config = load_config(named | yaml.safe_load(advice))
    optimizer = build_optimizer(config)
    assert config.optimizer == named.get("optimizer", "adamw_torch")
    assert (optimizer.betas, optimizer.eps) == ([0.9, 0.95], 1e-6)
