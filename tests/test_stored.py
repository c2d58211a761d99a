"""What released versions stored still opens. Add a folder to tests/stored for each new format.

Never write these files again: they stand for users' own.
"""

import json
from pathlib import Path

import pytest

import mlxtune
from mlxtune.config import load_config
from tests.runs import episodes, metrics

# Each was interrupted in the middle of its second update, and has a loss that it would have ended
# with. The second is DPO, with rows enough for their order to depend on their lengths.
FINAL_LOSSES = {"v1": 6.077397, "v2": 0.699015, "v3": 6.077397}


@pytest.fixture(params=FINAL_LOSSES)
def settings(request, stored_copy):
    stored_copy(request.param)
    return load_config("run.yaml").model_dump(exclude_unset=True)


def test_a_checkpoint_resumes_to_the_loss_of_the_uninterrupted_run(settings):
    result = mlxtune.train(settings | {"resume": True}, quiet=True)
    assert result.valid_loss == pytest.approx(FINAL_LOSSES[Path.cwd().name], rel=1e-4)
    assert [step["iter"] for step in metrics("run", "step")] == list(range(1, 9))


@pytest.mark.parametrize("settings", ["v1"], indirect=True)
def test_a_run_of_format_1_keeps_its_order_of_rows(settings):
    mlxtune.train(settings | {"resume": True}, quiet=True)
    assert json.loads(Path("run/adapter_config.json").read_text())["group_by_length"] is False
    with pytest.raises(mlxtune.InputError, match="group_by_length was False"):
        mlxtune.train(settings | {"resume": True, "group_by_length": True}, quiet=True)


def test_an_adapter_is_tested_and_trained_further(settings):
    settings |= {"objective": settings.get("objective", "sft").replace("dpo", "orpo")}
    tested = mlxtune.train(settings | {"test": True, "data": "data/valid.jsonl"}, quiet=True)
    further = {"resume_adapter_file": "run/adapters.safetensors", "adapter_path": "next"}
    mlxtune.train(settings | further, quiet=True)
    assert metrics("next", "validation")[0]["loss"] == pytest.approx(tested.test_loss)
    assert tested.test_loss != pytest.approx(metrics("run", "validation")[0]["loss"])


def test_an_adapter_is_exported(settings, cli):
    assert cli("export", "run", "--format", "merged", "--output", "merged")[0] == 0
    test = {"test": True, "data": "data/valid.jsonl"}
    test |= {"objective": settings.get("objective", "sft").replace("dpo", "orpo")}
    tuned = mlxtune.train(settings | test, quiet=True)
    merged = mlxtune.train(settings | test | {"model": "merged", "adapter_path": ""}, quiet=True)
    assert merged.test_loss == pytest.approx(tuned.test_loss)


def test_completions_that_wait_in_a_checkpoint_are_trained(stored_copy):
    """GRPO was interrupted between two updates on them. If it sampled anew, they would get 0."""
    stored_copy("rollouts3")
    settings = load_config("run.yaml").model_dump(exclude_unset=True) | {"resume": True}
    mlxtune.train(settings, rewards=[lambda completions: [0] * len(completions)], quiet=True)
    last = metrics("run", "step")[-1]
    assert (last["iter"], last["reward"]) == (4, 4.5)
    assert last["loss"] == pytest.approx(-0.049627, rel=1e-3)


def test_waiting_batches_of_format_4_are_trained_and_their_episodes_written(stored_copy, cli):
    """It was interrupted after the first of two batches, each of which trains twice."""
    stored_copy("rollouts4")
    assert cli("report", "run")[0] == 0
    assert "Best of 3" in Path("run/report.html").read_text("utf-8")
    before = episodes("run")
    settings = load_config("run.yaml", {"resume": True})
    mlxtune.train(settings, rewards=[lambda completions: [0] * len(completions)], quiet=True)
    assert metrics("run", "step")[-1]["loss"] == pytest.approx(-0.030402, rel=1e-3)
    assert episodes("run")[:6] == before
    added = episodes("run")[6:]
    assert ({each["iter"] for each in added}, sum(each["reward"] for each in added)) == ({2}, 8)


def test_a_run_with_a_record_and_profiles_resumes_by_its_folder_alone(stored_copy):
    stored_copy("record3")
    result = mlxtune.train({"adapter_path": "run", "resume": True}, quiet=True)
    assert result.valid_loss == pytest.approx(4.154630, rel=1e-4)


def test_stored_digests_find_the_held_out_rows_in_a_changed_file(stored_copy):
    def held_out_prompts():
        answers = mlxtune.evaluate("run", max_tokens=1, quiet=True)["answers"]
        return sorted(answer["prompt"] for answer in answers)

    stored_copy("record3")
    before = held_out_prompts()
    data = Path("data.jsonl")
    new_row = '{"prompt": "Say more:", "completion": "no"}\n'
    data.write_text("".join([new_row, *reversed(data.read_text().splitlines(keepends=True))]))
    assert (len(before), held_out_prompts()) == (3, before)


@pytest.mark.parametrize("by_folder_alone", [True, False])
@pytest.mark.parametrize(("name", "loss"), [("chats3", 5.517271), ("strings3", 0.418333)])
def test_a_run_keeps_the_defaults_that_it_began_with(stored_copy, name, loss, by_folder_alone):
    """One has whole chats, rows that come twice and adamw_torch. One has strings and a dropout."""
    stored_copy(name)
    source = {"adapter_path": "run"} if by_folder_alone else "run.yaml"

    def stop_at_5(event):
        if event.event == "step" and event.iter == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):  # The rest then resumes from today's format.
        mlxtune.train(load_config(source, {"resume": True}), [stop_at_5], quiet=True)
    result = mlxtune.train(load_config(source, {"resume": True}), quiet=True)
    assert result.valid_loss == pytest.approx(loss, rel=1e-4)
