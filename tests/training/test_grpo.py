"""GRPO: against TRL's trainer on the same completions, and what it does with rewards."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import trl
import trl.rewards

import mlxtune
from mlxtune import graders
from mlxtune.config import load_config
from mlxtune.config.objectives import RewardSettings, SamplingSettings
from mlxtune.engine import Engine
from mlxtune.session.session import Session
from tests import scripted, tiny
from tests.oracle import error
from tests.runs import metrics, of_kind, weights
from tests.trl_oracle import SecondStep, gradients, grpo_inputs_and_loss

REWARDS = """
def letters(completions, **kwargs):
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [sum(map(str.isalpha, text)) / 10 for text in texts]

def sometimes(completion_ids, level, **kwargs):
    return [None if ids[0] % 3 == 0 else ids[0] % 5 * n for ids, n in zip(completion_ids, level)]

def constant(prompts, **kwargs):
    return [0.1] * len(prompts)

def raising(prompts, trainer_state, **kwargs):
    return [1 / (trainer_state.global_step < 2 or p != "Say 3:") for p in prompts]

def nonsense(prompts, trainer_state, **kwargs):
    return ["high" if trainer_state.global_step > 1 and p == "Say 3:" else 1 for p in prompts]

def logging(prompts, log_metric, log_extra, **kwargs):
    log_metric("seen", len(prompts))
    log_extra("column", prompts)
    return [0] * len(prompts)

def never(prompts, **kwargs):
    return [None] * len(prompts)

def at_first(prompts, trainer_state, **kwargs):
    return [n if trainer_state.global_step == 0 else None for n in range(len(prompts))]
"""
SMALL = {"num_generations": 4, "max_completion_length": 10}


@pytest.fixture
def named(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda *names: [f"{tmp_path}/rewards.py:{name}" for name in names]


@pytest.fixture
def grpo(tmp_path, named):
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", tiny.prompts(4))
    return SMALL | {"objective": "grpo", "rewards": named("letters"), "data": data}


@pytest.fixture
def sampled(monkeypatch):
    """The samples of each call."""
    calls, real = [], Session.sample

    def noting(*arguments):
        calls.append(real(*arguments))
        return calls[-1]

    monkeypatch.setattr(Session, "sample", noting)
    return calls


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It has so many end tokens that some completions stop, and others are cut."""
    folder = Path(tiny.save(tmp_path_factory.mktemp("models") / "talker", num_hidden_layers=2))
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"eos_token_id": STOPS}))
    return str(folder)


STOPS = [tiny.EOS, 4, *range(264, 288)]
REUSED = {"num_iterations": 2, "epsilon": 0.05}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "own"),
    [
        ({}, {}),
        ({"loss_type": "grpo", "temperature": 0.7, "beta": 0.2}, {}),
        ({"beta": 0.2, "use_bias_correction_kl": False}, {}),
        ({"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True}, {}),
        ({"scale_rewards": "batch", "mask_truncated_completions": True}, {}),
        (REUSED | {"epsilon_high": 0.1, "beta": 0.1}, {"grad_checkpoint": True, "tile_tokens": 20}),
        (REUSED | {"importance_sampling_level": "sequence", "loss_type": "grpo"}, {}),
    ],
    ids=str,
)
def test_the_loss_and_gradients_are_trls(
    train, config, tmp_path, named, sampled, talker, shared, own
):
    """TRL is handed our completions. It calls the rewards, and works out the advantages itself."""
    config["model"], rows = talker, tiny.prompts(3, as_messages="beta" in shared)
    shared = SMALL | shared | {"reward_weights": [1.0, 0.3]}
    own = own | {"objective": "grpo", "rewards": named("letters", "sometimes")}
    if "beta" not in shared:
        own["chat_template"] = "none"  # TRL joins strings as they are.
    ours = SecondStep(train, config, tmp_path, rows, 5e-3, **shared, **own)
    is_reused, functions = "num_iterations" in shared, {}
    exec(REWARDS, functions)
    peer = ours.peer(ours.start)  # TRL takes the adapter that it is given as its reference.
    args = trl.GRPOConfig(**ours.settings(per_device_train_batch_size=12, **shared))
    rewards = [functions["letters"], functions["sometimes"]]
    trainer = trl.GRPOTrainer(peer.model, rewards, args=args, **ours.arguments())
    trainer.eos_token_ids = STOPS
    left = list(sampled[-1])

    def complete(prompt_ids, *_, **__):
        answers = []
        for ids in prompt_ids:
            found = next(s for s in left if s.tokens[s.weights == 0].tolist() == ids)
            left.remove(found)
            answers.append(found.tokens[len(ids) :].tolist())
        return answers, None, None

    trainer._generate_single_turn = complete
    _, loss = grpo_inputs_and_loss(trainer, peer, ours, is_reused)
    theirs, step = trainer._metrics["train"], ours.event

    assert {sample.finish_reason for sample in sampled[-1]} == {"stop", "length"}
    assert step.loss == pytest.approx(loss.item(), rel=1e-4, abs=1e-7)
    assert error(ours.grads, gradients(peer, loss)) < 1e-4
    for name in ("reward", "reward_std", "rewards/sometimes/mean", "rewards/letters/std"):
        assert step.metrics[name] == pytest.approx(theirs[name][0], rel=1e-5)
    assert step.metrics["completion_length"] == pytest.approx(theirs["completions/mean_length"][0])
    assert step.metrics["truncated_share"] == pytest.approx(theirs["completions/clipped_ratio"][0])
    assert len(sampled) == (1 if is_reused else 2)
    if is_reused:
        assert 0 < step.metrics["clipped_share"] < 1
    if "beta" in shared:
        assert step.metrics["kl"] > 1e-4
        assert step.metrics["kl"] == pytest.approx(theirs["kl"][0], rel=1e-3)


@pytest.mark.slow
def test_rewards_alone_teach(config):
    def digits(completions):
        return [sum(map(str.isdigit, text)) / 4 for text in completions]

    settings = {"objective": "grpo", "max_completion_length": 4, "num_generations": 16}
    settings |= {"iters": 40, "learning_rate": 3e-3}
    data = {"train_data": tiny.prompts(8), "valid_data": tiny.prompts(12)[8:]}
    result = mlxtune.train(config | settings, rewards=[digits], quiet=True, **data)
    first, last = (event for event in result.history if event["event"] == "validation")
    assert first["reward"] < 0.3 < 0.8 < last["reward"] == -last["loss"]


def test_an_update_is_one_sampling_however_it_is_divided(train, config, grpo, tmp_path, sampled):
    settings = grpo | {"optimizer": "sgd", "scale_rewards": "batch", "val_batches": 0}
    train(**settings, batch_size=4, iters=1, adapter_path=str(tmp_path / "whole"))
    train(**settings, batch_size=1, grad_accumulation_steps=4, iters=4)
    assert [len(samples) for samples in sampled] == [16, 16]
    assert error(weights(config["adapter_path"]), weights(tmp_path / "whole")) < 1e-5


def test_equal_rewards_cost_no_backward_pass_and_are_told(train, grpo, named, monkeypatch, caplog):
    def count_from_now(event):
        if event.event == "start":
            monkeypatch.setattr(Engine, "start", lambda *_: pytest.fail("A step has run."))

    events, settings = [], grpo | {"rewards": named("constant"), "num_generations": 3, "iters": 5}
    train([count_from_now, events.append], **settings)
    assert "No prompt has taught anything yet" in caplog.text
    steps = of_kind(events, "step")
    assert {(s.loss, s.grad_norm, s.metrics["equal_share"]) for s in steps} == {(0, 0, 1)}
    assert steps[0].reward == pytest.approx(0.1)
    assert caplog.text.count("For 8 of the last 8 prompts, all completions got equal rewards") == 1


@pytest.mark.parametrize(
    ("reward", "settings", "words"),
    [
        ("never", {}, "For 8 of its 8 prompts, no reward applied.*not only None"),
        ("never", {"iters": 1000, "batch_size": 4}, "For 64 of its 64 prompts"),
        ("never", {"num_iterations": 2, "beta": 0.1}, "no reward applied"),
        ("constant", {"batch_size": 16}, "learned nothing.*got equal rewards"),
        ("letters", {"mask_truncated_completions": True}, "Raise max_completion_length"),
        (
            "constant",
            {
                "valid_fraction": 0.25,
                "steps_per_eval": 1,
                "early_stopping_patience": 1,
                "batch_size": 64,
            },
            "equal rewards",
        ),
    ],
)
def test_a_run_that_learns_nothing_fails(
    cli, config_file, grpo, named, tmp_path, reward, settings, words
):
    model = scripted.save(tmp_path / "model", ["one ", "two "])
    settings |= {"model": model, "rewards": named(reward), "max_completion_length": 1}
    code, _, said = cli("lora", "-c", config_file(**grpo | settings))
    assert (code, "Traceback" in said) == (2, False)
    assert re.search(words, said), said


def test_a_resumed_run_remembers_whether_it_has_learned(train, grpo, named):
    settings = grpo | {"max_completion_length": 1, "resume": True}
    for _ in range(2):
        with pytest.raises(mlxtune.InputError, match="learned nothing"):
            train(**settings | {"rewards": named("never")})
    train(**settings | {"rewards": named("at_first"), "resume": False}, overwrite=True, iters=1)
    assert len(of_kind(train(**settings | {"rewards": named("never")}), "step")) == 3


def test_a_reward_that_looks_for_a_thoughts_tags_is_told_where_they_are(config, tmp_path, caplog):
    def as_written(completion_texts):
        return trl.rewards.think_format_reward([[{"content": text}] for text in completion_texts])

    def places(completions):
        return list(range(len(completions)))

    config |= SMALL | {"objective": "grpo", "iters": 1, "val_batches": 0}
    config["model"] = scripted.save(tmp_path / "model", ["<think>", "Hm.", "</think>", "Yes."])
    rewards, rows = [trl.rewards.think_format_reward, as_written, places], tiny.prompts(2, True)
    result = mlxtune.train(config, train_data=rows, rewards=rewards, quiet=True)
    [step] = metrics(result.adapter_path, "step")
    assert step["metrics"]["rewards/as_written/mean"] == 1
    assert re.findall(r"(\w+) gave 0 to all", caplog.text) == ["think_format_reward"]


@pytest.mark.slow
def test_the_manuals_commands_and_function_work(cli, model_folder, tmp_path, monkeypatch):
    """With a tiny model, and a few of the example's rows."""
    pages = "".join(
        Path(f"docs/{name}.md").read_text("utf-8") for name in ("objectives", "evaluating")
    )
    training, scoring = re.search(r"```sh\n(.*?)```", pages, re.DOTALL)[1].splitlines()
    small = ["--model", model_folder, "--iters", 1, "--warmup-steps", 0, "--val-batches", 0]
    for folder in ("configs", "examples/rewards"):
        shutil.copytree(folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    code, _, said = cli(*shlex.split(training, comments=True)[1:], *small)
    assert code == 0, said
    short = "--rows", 2, "--max-tokens", 2
    assert cli(*shlex.split(scoring)[1:], *short)[0] == 0
    assert shlex.split(scoring)[3:] == graders.metric_flags(load_config("configs/grpo.yaml"))
    fragments = re.findall(r"```py\n(.*?)```", pages, re.DOTALL)
    Path("own.py").write_text("".join(code for code in fragments if "mlxtune." not in code))
    for as_messages in (False, True):
        rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.prompts(2, as_messages))
        own = "--data", rows, "--metric", "own.py:is_short", "own.py:has_thought"
        code, _, said = cli("eval", "adapters/grpo", *short, *own)
        assert code == 0, said


@pytest.mark.parametrize(
    ("settings", "flags"),
    [({}, []), ({"objective": "grpo", "rewards": ["number"]}, []), ({"objective": "grpo"}, None)],
)
def test_only_code_needs_flags_for_eval(settings, flags):
    assert graders.metric_flags(load_config(settings)) == flags


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("raising", r"failed on \S+:4: ZeroDivisionError.*line 13"),
        ("nonsense", r"'high' for \S+:4"),
    ],
)
def test_a_failing_reward_stops_the_run_with_a_checkpoint(
    cli, config, config_file, grpo, named, name, words
):
    file = config_file(**grpo | {"rewards": named("letters", name), "batch_size": 4})
    code, _, said = cli("lora", "-c", file)
    assert (code, "Traceback" in said, "saved at iteration 2" in said) == (2, False, True)
    assert re.search(f"rewards.py:{name} .*{words}", said)
    assert cli("lora", "-c", file, "--resume", "--rewards", *named("letters"))[0] == 0
    assert [step["iter"] for step in metrics(config["adapter_path"], "step")] == [1, 2, 3, 4]


def test_a_stored_run_cannot_have_code_run(cli, train, config, grpo, tmp_path):
    train(**grpo, valid_fraction=0.5)
    (tmp_path / "rewards.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()" + REWARDS)
    run = config["adapter_path"]
    for command in (["--resume"], ["--test"]):
        code, _, said = cli("lora", "--adapter-path", run, *command)
        assert (code, f"--rewards {grpo['rewards'][0]}" in said) == (2, True)
    code, _, said = cli("eval", run)
    assert (code, f"--metric {grpo['rewards'][0]}" in said) == (2, True)
    assert cli("chat", run, "--prompt", "Hi", "--max-tokens", 2, "--temperature", 0.5)[0] == 0
    assert cli("export", run, "--format", "merged", "--output", tmp_path / "merged")[0] == 0
    assert not (tmp_path / "ran").exists()
    shown = cli("eval", run, "--json", "--max-tokens", 10, "--metric", *grpo["rewards"])[1]
    tuned, last = json.loads(shown)["results"][1], metrics(run, "validation")[-1]
    assert tuned["metrics"]["letters"] == -tuned["loss"] == pytest.approx(last["reward"])
    assert (tmp_path / "ran").exists()


@pytest.mark.usefixtures("reports")
def test_the_terminal_and_the_report_show_rewards_and_completions(
    cli, config, config_file, grpo, named, tmp_path, sampled
):
    rows = [row | {"prompt": f"<script>{row['prompt']}"} for row in tiny.prompts(4)]
    tiny.write_jsonl(Path(grpo["data"]), rows)
    file = config_file(**grpo | {"rewards": named("letters", "logging"), "valid_fraction": 0.25})
    _, shown, said = cli("lora", "-c", file)
    assert re.search(r"Iter 4: reward [\d.]+, rewards/letters .*truncated share \d+%", shown)
    assert "validation reward went from" in said
    assert "log_extra" not in said
    assert metrics(config["adapter_path"], "step")[0]["metrics"]["logged/seen"] == 8
    [event] = metrics(config["adapter_path"], "completions")
    assert {event["best"], event["worst"]} <= {sample.text for sample in sampled[1]}
    letters = sum(
        map(str.isalpha, re.sub("|".join(map(re.escape, tiny.SPECIAL)), "", event["best"]))
    )
    assert event["best_reward"] == letters / 10 > event["worst_reward"]
    page = Path(config["adapter_path"], "report.html").read_text("utf-8")
    assert ("Best of 4" in page, "&lt;script&gt;Say" in page) == (True, True)
    assert ("<script>Say" in page, "diverged" in page) == (False, False)


def test_the_answer_that_built_in_rewards_expect_comes_from_any_usual_field(
    cli, config_file, tmp_path
):
    ask = [{"role": "user", "content": "6 x 7?"}]
    rows = [
        {"prompt": ask, "answer": 42},
        {"prompt": ask, "Solution": "42"},
        {"prompt": ask, "completion": "42"},
        {"messages": [*ask, {"role": "assistant", "content": "42"}]},
        {"instruction": "6 x 7?", "output": "42"},
    ]
    file = config_file(objective="grpo", data=tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert cli("data", "-c", file, "--samples", 5)[1].count("Expected: 42\n") == 5
    assert len(set(cli("data", "-c", file, "--jsonl")[1].splitlines())) == 1


def test_a_prompt_is_never_cut(train, grpo, caplog, sampled):
    rows = [{"prompt": "a" * length, "level": 1} for length in (5, 14, 19, 30)]
    train(**grpo, train_data=rows, max_seq_length=20, iters=1, chat_template="none")
    assert {len(sample.tokens) for sample in sampled[0]} == {16, 20}
    assert re.search(r"no room for a completion in 2 rows \(train_data\[2\], ", caplog.text)
    assert re.search(r"In 1 row \(train_data\[1\]\), max_seq_length leaves less", caplog.text)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rewards": None}, "needs rewards"),
        ({"rewards": "numbr"}, "no reward numbr. Did you mean number"),
        ({"reward_weights": [1, 2]}, "one weight for each"),
        ({"num_generations": 1}, "num_generations is 1"),
        ({"temperature": 0}, "temperature is 0"),
        ({"loss_type": "cispo"}, "'dapo', 'dr_grpo' or 'grpo'"),
        ({"rewards": "exact", "valid_fraction": 0.5}, "No reward applies to any held-out row"),
        ({"train_data": [{"question": "a"}]}, r"train_data\[0\].*prompt_feature"),
        ({"train_data": [{"prompt": [{"role": "assistant", "content": "a"}]}]}, "ends with the"),
    ],
)
def test_what_cannot_work_is_refused(train, grpo, settings, words):
    with pytest.raises(mlxtune.InputError, match=words):
        train(**grpo | settings)


@pytest.mark.parametrize(
    ("completions", "batches", "meant"), [(16, 2, (2, 2, 20)), (4, 4, (2, 1, 10))]
)
def test_trls_batch_counts_completions(completions, batches, meant):
    written = {"rl": "grpo", "per_device_train_batch_size": completions, "max_steps": 10}
    written |= {"gradient_accumulation_steps": batches, "reward_funcs": ["number"]}
    config = load_config(written | {"scale_rewards": False})
    assert (config.batch_size, config.grad_accumulation_steps, config.iters) == meant
    assert (config.rewards, config.scale_rewards, config.beta) == (("number",), "none", 0)


def test_the_defaults_are_trls(tmp_path):
    ours = load_config({"objective": "grpo"})
    theirs = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False)
    names = {*RewardSettings.model_fields, *SamplingSettings.model_fields, "beta"} - {"rewards"}
    assert {name: getattr(ours, name) for name in names} == {n: getattr(theirs, n) for n in names}


def test_the_settings_of_another_objective_are_left_out_with_a_notice(caplog):
    config = load_config({"objective": "dpo", "loss_type": "sigmoid", "num_iterations": 3})
    assert (config.loss_type, config.num_iterations, config.beta) == ("dapo", 1, 0.1)
    assert "num_iterations has no effect, as the objective is dpo" in caplog.text


def test_a_loop_of_ones_own_passes_prompts(config, grpo):
    trainer = mlxtune.Trainer(config | grpo | {"chat_template": "none"}, quiet=True)
    step = trainer.step(tiny.prompts(3))
    assert (step.tokens, np.isfinite(step.reward), step.grad_norm > 0) == (120, True, True)
