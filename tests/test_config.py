"""Configs as people write them."""

from pathlib import Path

import pytest
from mlx_lm import lora

from mlxtune import Config, InputError
from mlxtune.commands.table import parse
from mlxtune.config import load_config
from mlxtune.config.flags import read_flags


@pytest.fixture
def read(tmp_path):
    def load(content):
        path = tmp_path / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


def from_flags(*flags, source=None):
    return load_config(source or {}, read_flags(parse(["lora", *flags])))


def test_the_defaults_are_mlx_lms():
    ours = Config().model_dump(exclude_none=True)
    for key, default in lora.CONFIG_DEFAULTS.items():
        if key not in ("train", "config", "optimizer_config", "mask_prompt"):
            assert ours.get(key) == default, key


def test_every_flag_of_mlx_lm_is_accepted():
    for action in lora.build_parser()._actions[1:]:
        value = [] if action.nargs == 0 else [action.choices[0] if action.choices else "2"]
        for flag in action.option_strings:
            assert hasattr(parse(["lora", flag, *value]), action.dest)


def test_flags_win_over_the_file():
    source = {"iters": 5, "grad_checkpoint": True, "lora_parameters": {"rank": 4, "scale": 3}}
    flags = ("--iters", "7", "--no-grad-checkpoint", "--lora-parameters", "{rank: 2}")
    config = from_flags(*flags, source=source)
    assert config.iters == 7
    assert not config.grad_checkpoint
    assert (config.lora_parameters.rank, config.lora_parameters.scale) == (2, 3)


@pytest.mark.parametrize(
    ("source", "flags", "meant"),
    [
        ({}, "--rank 16", {"lora_parameters": {"rank": 16}}),
        (
            {"rank": 4, "lora_alpha": 8},
            "--rank 16",
            {"lora_parameters": {"rank": 16, "scale": 0.5}},
        ),
        (
            {"lora_parameters": {"rank": 64, "scale": 5}},
            "--lora-parameters={'alpha':128}",
            {"lora_parameters": {"rank": 64, "scale": 2}},
        ),
        ({"resume": True}, "--no-overwrite", {"resume": True}),
        ({"overwrite": True}, "--no-resume", {"overwrite": True}),
        ({"resume": True}, "--overwrite", {"overwrite": True}),
        ({"num_epochs": 2}, "--iters 5", {"iters": 5}),
        ({"iters": 5}, "--num_train_epochs 2", {"epochs": 2}),
        ({"warmup_steps": 5}, "--warmup-ratio 0.1", {"warmup_ratio": 0.1}),
        ({"max_steps": 5}, "--grad-acc 3", {"iters": 15, "grad_accumulation_steps": 3}),
        ({}, "--lr-schedule cosine --wei 0.1", {"lr_schedule": "cosine", "weight_decay": 0.1}),
        (
            {},
            "--rank-t=5 --wi off --adapter a --lr 0.1",
            {"rank_timeout": 5, "wired_limit": "off", "adapter_path": "a", "learning_rate": 0.1},
        ),
    ],
)
def test_flags_mean_what_they_say(source, flags, meant):
    found = from_flags(*flags.split(), source=source)
    assert found.model_dump() == Config.model_validate(meant).model_dump()


def test_rank_in_python():
    assert Config(rank=4, lora_parameters={"scale": 2}).lora_parameters.rank == 4
    assert load_config(Config(rank=4)).lora_parameters.rank == 4


def test_abbreviations_are_echoed_in_full(cli, config_file, capsys):
    said = cli("data", "--conf", config_file(), "--rank-t", 16)[2]
    assert "--conf is read as --config." in said
    assert "--rank-t is read as --rank-timeout." in said
    with pytest.raises(SystemExit, match="2"):
        cli("lora", "--ran", 5)
    assert "--ran could be --rank, --rank-timeout." in capsys.readouterr().err


def test_a_config_of_axolotls(read):
    written = """
        base_model: a/b
        output_dir: out
        load_in_4bit: false
        adapter: lora
        lora_r: 32
        lora_alpha: 16
        lora_dropout: 0.05
        lora_target_modules: [q_proj]
        sequence_len: 512
        micro_batch_size: 2
        gradient_accumulation_steps: 4
        num_epochs: 2
        optimizer: adamw_bnb_8bit
        lr_scheduler: cosine
        warmup_steps: 10
        save_steps: 50
        val_set_size: 0.05
        train_on_inputs: false
        gradient_checkpointing: true
        resume_from_checkpoint:
        bf16: auto
    """
    assert read(written).model_dump(exclude_defaults=True) == {
        "model": "a/b",
        "adapter_path": "out",
        "lora_parameters": {"rank": 32, "scale": 0.5, "dropout": 0.05, "keys": ("q_proj",)},
        "max_seq_length": 512,
        "batch_size": 2,
        "grad_accumulation_steps": 4,
        "epochs": 2,
        "optimizer": "adamw_torch",
        "lr_schedule": "cosine",
        "warmup_steps": 10,
        "save_every": 200,
        "valid_fraction": 0.05,
        "train_on": "assistant",
        "grad_checkpoint": True,
    }


def test_training_is_implied_unless_only_a_test_is_asked():
    assert from_flags().trains
    assert from_flags("--train", "--test").trains
    assert not from_flags("--test").trains


@pytest.mark.parametrize(
    ("written", "meant", "notice"),
    [
        ("lora_layers: 4", {"num_layers": 4}, "run.yaml:1: lora_layers is read as num_layers"),
        ("batch-size: 3", {"batch_size": 3}, "batch-size is read as batch_size"),
        ("use_dora: true", {"fine_tune_type": "dora"}, "use_dora"),
        ("use_dora: false", {}, ""),
        ("learning_rate: 2e-5", {"learning_rate": 0.00002}, ""),
        ("lr_schedule:\niters: 3", {"iters": 3}, ""),
        ("optimizer: AdamW", {"optimizer": "adamw"}, ""),
        ("lora_parameters: {rank: 4}", {"lora_parameters": {"rank": 4, "scale": 20}}, ""),
        (
            "lora_parameters: {rank: 4, alpha: 16}",
            {"lora_parameters": {"rank": 4, "scale": 4}},
            "alpha is read as scale: 4",
        ),
        (
            "lora_parameters: {alpha: 16, scale: 10}",
            {"lora_parameters": {"scale": 10}},
            "alpha is ignored",
        ),
        ("data: [a, {path: b}]", {"data": [{"path": "a"}, {"path": "b"}]}, ""),
        ("hf_dataset: {name: a/b}", {"hf_dataset": [{"path": "a/b"}]}, "name is read as path"),
        ("wired_limit: off", {"wired_limit": "off"}, ""),
        ("memory_budget: 800MiB", {"memory_budget": 800 * 2**20}, ""),
        ("iters: 5\nepochs: 2", {"iters": 5, "epochs": 2}, "iters is ignored, because epochs"),
        ("lora_rank: 4", {"lora_parameters": {"rank": 4}}, "lora_rank is read as rank: 4"),
        ("per_device_train_batch_size: 1", {"batch_size": 1}, "is read as batch_size: 1"),
        ("max_steps: 9\nnum_train_epochs: 3", {"iters": 9}, "epochs is ignored, because max_steps"),
        ("max_steps: -1\nnum_train_epochs: 3", {"epochs": 3}, "is read as epochs: 3"),
        ("lr_scheduler_type: constant_with_warmup", {"lr_schedule": "constant"}, "lr_schedule"),
        ("target_modules: all-linear", {}, "target_modules"),
        ("eval_strategy: steps", {}, "eval_strategy has no effect. Write steps_per_eval"),
        ("lora_parameters: {bias: none, rank: }", {}, "unknown settings: lora_parameters.bias"),
        ("author: me\nnotes: none", {}, "ignoring unknown settings: author, notes"),
    ],
)
def test_dialects(read, caplog, written, meant, notice):
    assert read(written).model_dump() == Config.model_validate(meant).model_dump()
    assert notice in caplog.text


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({"lr_schedule": {"name": "cosine_decay", "arguments": [0.1, 2]}}, "overrides learning"),
        (
            {"lr_schedule": {"name": "cosine_decay", "arguments": [1e-3, 4]}}
            | {"grad_accumulation_steps": 2},
            "counts updates and needs 4, but the run makes 2",
        ),
        ({"warmup_steps": 100}, "the warm-up takes 100 updates, and the run makes 4"),
        ({"optimizer_config": {"adamw": {"eps": 1}}}, "optimizer_config.adamw has no effect"),
        ({"num_layers": 16}, "the model has 2 blocks"),
        ({"lora_parameters": {"keys": ["q_proj"]}}, "self_attn.q_proj in 2 of 2 blocks: 1,024 par"),
    ],
)
def test_notices_of_a_run(cli, config_file, settings, notice):
    code, _, said = cli("lora", "-c", config_file(**settings))
    assert code == 0
    assert notice in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_editors_save_it(read, encoding):
    config = read("# é\r\n\r\niters: 3  \r\nadapter_path: 2026-01-31\r\n".encode(encoding))
    assert (config.iters, config.adapter_path) == (3, "2026-01-31")


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("iters: 3\nlearning_rat: 1", "run.yaml:2: .*Did you mean learning_rate"),
        ("seed: 1\nload_in_4bit: true", "run.yaml:2: load_in_4bit .* q_bits: 4"),
        ("use_rslora: true\nadam_beta2: 0.95", "(?s)square root of the rank.*betas"),
        ("rank: 4\nlora_parameters: {rank: 8}", "run.yaml:1: rank is 4, but lora_parameters.rank"),
        ("seed: 1\nnum_epochs: 0", "run.yaml:2: epochs is 0"),
        ("seed: 1\nlora_r: 0", "run.yaml:2: lora_parameters.rank is 0"),
        ("num_train_epoch: 2", "Did you mean num_train_epochs"),
        ("lr_schedule: polynomial", "'cosine', 'linear' or 'constant'"),
        ("warmup_ratio: 10", "warmup_ratio is 10"),
        (
            "warmup_ratio: 0.1\nlr_schedule: {name: cosine_decay, arguments: [1, 9], warmup: 2}",
            "warmup_ratio and lr_schedule.warmup conflict",
        ),
        ("rank: 2\nlora_parameters: 3", "run.yaml:2: lora_parameters is 3"),
        ("lora_parameters: {rank:16}", "run.yaml:1: rank:16 .* Write rank: 16"),
        ("iters: many", "run.yaml:1: iters is 'many', but it should be a valid integer"),
        ("iters: yes", "iters is True"),
        ("seed: 1\nbatch_size: 0", "run.yaml:2: batch_size is 0"),
        ("learning_rate: .nan", "finite"),
        ("lora_parameters:\n  dropout: 1.5", "run.yaml:2: lora_parameters.dropout"),
        ("lora_parameters:\nscale: 4", "run.yaml:2: .*indented under lora_parameters"),
        ("lora_parameters:\n\trank: 4", "run.yaml:2: .*tab"),
        ("iters: 3\niters: 4", "run.yaml:2: iters is already set on line 1"),
        ("optimizer: lion", "'adam', 'adamw'"),
        ("lr_schedule: {name: cosine_decay}", "lr_schedule.arguments is missing"),
        ("memory_budget: 12", "with its unit"),
        ("cache_limit: 20KB", "cache_limit is '20KB', but it should be at least 1MB"),
        ("data:\n- path: a\n  weight: -1", "run.yaml:3: data.0.weight is -1"),
        ("data:\n- path: a\n  wieght: 1", "run.yaml:3: .*Did you mean weight"),
        ("streaming: true\nepochs: 1", "run.yaml:2: a stream has no known length"),
        ("iters:3", "expected settings"),
        ("train: false", "nothing to do"),
        ("model: !!python/name:os.getcwd", "run.yaml:1"),
        (b"model: caf\xe9", "UTF-8"),
        pytest.param("a: " + "[" * 5000, "nested 20 deep", id="deep"),
        pytest.param("#" * 300_000, "256 KiB", id="large"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
            "20,000 values",
            id="aliases",
        ),
    ],
)
def test_mistakes(read, written, message):
    with pytest.raises(InputError, match=message):
        read(written)


@pytest.mark.parametrize("path", sorted(Path("configs").glob("*.yaml")), ids=str)
def test_shipped_configs_load_without_a_notice(path, caplog):
    config = load_config(path)
    data = Path(config.data)  # Pictures are not shipped, but the program that draws them is.
    assert (data.with_name("generate.py") if config.image_processor_kwargs else data).exists()
    assert config.chat_template is None or Path(config.chat_template).exists()
    assert not caplog.text
