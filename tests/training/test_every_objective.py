"""What a run can do holds for GRPO, episodes, distillation and KTO too."""

import pytest

from tests import faults, launch, tiny
from tests.oracle import error
from tests.runs import figures, of_kind, weights
from tests.training.test_resume import PowerCutError, assert_same_run, fail_at

REWARD = "def letters(completions):\n    return [sum(map(str.isalpha, c)) for c in completions]"
GAME = """
class Echo:
    def reset(self, **row):
        return "Speak."

    def step(self, reply):
        letters = sum(map(str.isalpha, reply))
        return f"{letters} letters", letters, letters > 2
"""
SAMPLED = {"max_completion_length": 6, "temperature": 0.8}


@pytest.fixture(params=["grpo", "episodes", "distill", "self", "on_policy", "kto"])
def settings(request, tmp_path, one_block):
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "game.py").write_text(GAME)
    game = {"environment": f"{tmp_path}/game.py:Echo", "max_turns": 3, "max_seq_length": 160}
    rewards = {"rewards": [f"{tmp_path}/reward.py:letters"], "num_generations": 3}
    teacher = {"objective": "distill", "teacher": one_block}
    own, rows = {
        "grpo": ({"objective": "grpo", "beta": 0.1} | rewards | SAMPLED, tiny.prompts(12)),
        "episodes": (
            {"objective": "grpo", "num_generations": 3} | game | SAMPLED,
            tiny.prompts(12),
        ),
        "distill": (teacher | {"sft_weight": 0.2}, tiny.texts(12)),
        "self": (
            {"objective": "distill", "teacher": "self", "teacher_context": "Only I see this. " * 3},
            tiny.texts(12),
        ),
        "on_policy": (teacher | SAMPLED | {"on_policy": True}, tiny.prompts(12)),
        "kto": ({"objective": "kto"}, tiny.labelled(12)),
    }[request.param]
    return own | {"data": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "valid_fraction": 0.25}


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_resumed_run_is_the_run_that_was_never_interrupted(
    train, config, tmp_path, settings, streaming
):
    """Also in the middle of an update, and between two updates on the same completions."""
    if settings["objective"] == "grpo":
        settings["num_iterations"] = 2
    settings |= {"iters": 9, "grad_accumulation_steps": 2, "steps_per_eval": 3}
    settings |= {"lora_parameters": {"dropout": 0.2}, "streaming": streaming, "resume": True}
    train(adapter_path=str(tmp_path / "calm"), **settings)
    for iteration in (1, 2, 4, 7):
        with pytest.raises(PowerCutError):
            train([fail_at(iteration)], **settings)
    train(**settings)
    assert_same_run(config["adapter_path"], tmp_path / "calm")


@pytest.mark.slow
def test_offloading_and_ranks_make_the_same_run(train, config_file, tmp_path, settings):
    settings |= {"optimizer": "sgd", "learning_rate": 1e-4, "batch_size": 3}
    settings |= {"grad_accumulation_steps": 2}
    train(adapter_path=str(tmp_path / "plain"), **settings)
    train(adapter_path=str(tmp_path / "disk"), offload="all", **settings)
    for process in launch.launch(2, config_file(**settings)):
        said = process.communicate(timeout=120)[0]
        assert process.returncode == 0, said
    for name in ("disk", "run"):
        assert error(weights(tmp_path / name), weights(tmp_path / "plain")) < 1e-4, name
        found = figures(tmp_path / name, ("loss", "tokens", "reward"))
        expected = figures(tmp_path / "plain", ("loss", "tokens", "reward"))
        assert found == pytest.approx(expected, abs=1e-4), name


@pytest.mark.slow
def test_the_floor_is_flat_and_a_leak_is_named(train, settings):
    def leak(event):
        if event.event == "step" and event.iter > 15:
            kept.append(faults.megabyte())

    kept = []
    events = train([leak], iters=30, **settings)
    floors = [step.active_bytes for step in of_kind(events, "step")[:15]]
    assert max(floors) - min(floors) < 14  # A scalar may land in a larger buffer from the cache.
    [alarm] = of_kind(events, "alarm")
    assert (alarm.cause, alarm.iter > 15, "kept" in alarm.holder) == ("arrays", True, True)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_probes")
def test_the_plan_holds(train, tmp_path, settings):
    """The random model never stops, so its completions are as long as was planned."""
    model = tiny.save(tmp_path / "wide", intermediate_size=512, vocab_size=4000)
    if settings.get("teacher", "self") != "self":
        settings["teacher"] = tiny.save(tmp_path / "teacher", vocab_size=4000)
    if "temperature" in settings:
        settings["max_completion_length"] = 40
    events = train(model=model, grad_checkpoint=True, iters=5, **settings)
    peak = max(step.peak_bytes for step in of_kind(events, "step"))
    assert of_kind(events, "plan")[0].peak_bytes == pytest.approx(peak, rel=0.2)


def test_the_plan_covers_sampling(cli, config_file, tmp_path):
    def decoded_at_once(budget):
        code, shown, _ = cli("plan", "-c", file, "--memory-budget", budget)
        return code, int(shown.partition("Sampling decodes ")[2].split()[0])

    model = tiny.save(tmp_path / "bare", head_dim=512, num_hidden_layers=64)
    (tmp_path / "bare" / "model.safetensors").unlink()
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.prompts(4))
    file = config_file(model=model, data=data, objective="grpo")
    assert decoded_at_once("40GB") == (0, 16)
    assert decoded_at_once("6GB") in {(0, count) for count in range(2, 8)}
    assert decoded_at_once("400MB") == (75, 1)  # Too little for the arrays alone.
