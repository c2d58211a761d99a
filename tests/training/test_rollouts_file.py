"""Each episode is in `rollouts.jsonl` exactly once, and waiting batches are in the checkpoint."""

import json
import math
import resource
import shutil
import signal
from collections import Counter
from pathlib import Path

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxtune
from mlxtune.output import rollouts
from tests import launch, tiny
from tests.runs import episodes, metrics
from tests.training.test_resume import PowerCutError, fail_at

REWARD = """
def letters(completions, log_extra):
    log_extra("note", ["only in an episode"] * len(completions))
    return [sum(map(str.isalpha, text)) for text in completions]
"""
IN_A_BATCH = 6  # Two prompts, with three episodes for each.


@pytest.fixture
def config(config, tmp_path, one_block):
    return config | tiny.short_grpo(one_block, tmp_path, REWARD)


@pytest.fixture
def run(config):
    return Path(config["adapter_path"])


def by_iteration(folder):
    return Counter(episode["iter"] for episode in episodes(folder))


def test_the_file_has_the_episodes_that_the_figures_sum_up(train, run):
    events = train(iters=2)
    assert by_iteration(run) == {1: IN_A_BATCH, 2: IN_A_BATCH}
    for episode in episodes(run):
        letters = sum(map(str.isalpha, episode["messages"][-1]["content"]))
        assert (episode["reward"], episode["rewards"]) == (letters, {"letters": letters})
        assert (episode["format_version"], episode["extra"]) == (1, {"note": "only in an episode"})
    for step in metrics(run, "step"):
        rewards = [
            episode["reward"] for episode in episodes(run) if episode["iter"] == step["iter"]
        ]
        assert step["reward"] == pytest.approx(sum(rewards) / IN_A_BATCH)
    assert "only in an episode" not in repr(events) + (run / "metrics.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("passes", "batches", "expected"), [(2, 2, [1, 2, 5, 6]), (1, 3, range(1, 7)), (3, 1, [1, 4])]
)
def test_a_run_that_is_resumed_after_each_iteration_writes_each_episode_once(
    train, run, tmp_path, passes, batches, expected
):
    settings = {"iters": 6, "num_iterations": passes, "grad_accumulation_steps": batches}
    train(adapter_path=str(tmp_path / "calm"), **settings)
    for iteration in range(1, 6):
        with pytest.raises(PowerCutError):
            train([fail_at(iteration)], resume=True, **settings)
    train(resume=True, **settings)
    assert by_iteration(run) == dict.fromkeys(expected, IN_A_BATCH)
    assert episodes(run) == episodes(tmp_path / "calm")


def test_a_run_that_was_killed_in_the_middle_of_a_line(train, run, tmp_path):
    def copy_folder(event):
        if (event.event, event.iter) == ("step", 3):
            shutil.copytree(run, killed)

    killed = tmp_path / "killed"
    train([copy_folder], save_every=1)
    file = killed / rollouts.FILE
    assert max(by_iteration(killed)) == 3  # Its checkpoint is of iteration 2.
    file.write_bytes(file.read_bytes()[:-30])
    train(adapter_path=str(killed), resume=True)
    assert episodes(killed) == episodes(run)


def test_a_new_run_sets_the_earlier_episodes_aside(train, run):
    train(iters=2)
    train(iters=1, overwrite=True)
    assert (list(by_iteration(run)), list(by_iteration(run / "earlier-1"))) == ([1], [1, 2])


def test_a_loop_of_ones_own_writes_them_and_a_test_does_not(config, run):
    trainer = mlxtune.Trainer(config, quiet=True)
    trainer.step(tiny.prompts(1))
    trainer.step(tiny.prompts(3))
    trainer.save()
    mlxtune.train(config | {"test": True}, quiet=True)
    assert by_iteration(run) == {1: 3, 2: 9}


@pytest.mark.slow
def test_two_ranks_write_what_one_does(train, config_file, run, tmp_path):
    train(adapter_path=str(tmp_path / "alone"), iters=1)
    for process in launch.launch(2, config_file(iters=1)):
        said = process.communicate(timeout=120)[0]
        assert process.returncode == 0, said
    assert episodes(run) == episodes(tmp_path / "alone")


@pytest.mark.slow
def test_each_candidate_of_a_sweep_has_its_own(cli, config_file, run):
    file = config_file(valid_fraction=0.25, iters=6)
    code, _, said = cli("sweep", "-c", file, "--grid", "learning_rate=1e-3,1e-2")
    assert code == 0, said
    folders = [path.parent for path in run.glob(f"*/{rollouts.FILE}")]
    assert len(folders) == 2
    for folder in folders:
        assert by_iteration(folder) == {
            step["iter"]: IN_A_BATCH for step in metrics(folder, "step")
        }


def test_no_export_ships_them(train, cli, run, tmp_path):
    train(iters=1)
    for kind in ("merged", "peft"):
        assert cli("export", run, "--format", kind, "--output", tmp_path / kind)[0] == 0
        for file in (tmp_path / kind).iterdir():
            assert b"only in an episode" not in file.read_bytes()


def test_a_checkpoint_has_waiting_batches_as_arrays_and_only_while_they_wait(train, run):
    def stored():
        tensors, metadata = mx.load(str(run / "checkpoint.safetensors"), return_metadata=True)
        return sorted(name for name in tensors if "waiting" in name), len(metadata["state"])

    settings = {"grad_accumulation_steps": 2, "num_generations": 16, "iters": 2}
    with pytest.raises(PowerCutError):
        train([fail_at(1)], **settings)
    waiting, header_within_the_round = stored()
    assert waiting == ["waiting/0", "waiting/1"]
    train(resume=True, **settings)
    waiting, header_after_it = stored()
    assert waiting == []
    assert header_within_the_round < header_after_it + 100


@given(
    iterations=st.lists(st.integers(1, 9), max_size=12).map(sorted),
    text=st.text(st.characters() | st.sampled_from("\n\r\x85\u2028\ud800"), max_size=30),
    lost_bytes=st.integers(0, 200),
    done=st.integers(0, 9),
)
def test_rewinding_keeps_the_whole_lines_up_to_the_checkpoint(
    tmp_path_factory, iterations, text, lost_bytes, done
):
    path = tmp_path_factory.mktemp("run") / rollouts.FILE
    path.touch()
    for iteration in iterations:
        rollouts.append(path, iteration, [{"text": text, "reward": math.nan}])
    written = path.read_bytes()
    left = written[: max(0, len(written) - lost_bytes)]
    path.write_bytes(left)
    whole = iterations[: left.count(b"\n")]
    with path.open("rb") as file:
        assert rollouts.last_iteration(file) == max(whole, default=0)
    rollouts.rewind(path, done)
    assert episodes(path.parent) == [
        {"iter": iteration, "format_version": 1, "text": text, "reward": None}
        for iteration in whole
        if iteration <= done
    ]


def test_a_full_disk_leaves_whole_lines_and_says_what_is_missing(tmp_path):
    path = tmp_path / rollouts.FILE
    rollouts.append(path, 1, [{"text": "first"}])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(mlxtune.MlxtuneError, match=r"episodes of iteration 2: .* Make room"):
            rollouts.append(path, 2, [{"text": "x" * 600}] * 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert json.loads(path.read_text())["text"] == "first"
