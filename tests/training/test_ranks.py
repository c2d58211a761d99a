"""Several ranks, as real processes on 127.0.0.1."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxtune.session.checkpoint import Checkpoint
from mlxtune.session.ranks import Ranks
from tests import launch as launching
from tests import tiny
from tests.oracle import error
from tests.runs import figures, metrics, of_kind, weights

SGD = {"optimizer": "sgd", "learning_rate": 0.005, "batch_size": 3, "grad_accumulation_steps": 2}
ENDLESS = {"iters": 5000, "save_every": 5000, "steps_per_report": 3}
LEAK = """
import mlxtune, tests.faults
from mlxtune.session.session import Session
kept, forward_backward = [], Session.forward_backward

def leaking(*arguments):
    kept.extend(tests.faults.megabyte() for _ in range(8))
    return forward_backward(*arguments)

if rank == 1:
    Session.forward_backward = leaking
"""
GPUS = """
import tempfile, mlxtune
from mlxtune.device import backend
from mlxtune.plan import block_timer, profiler

os.environ["MLXTUNE_CACHE"] = tempfile.mkdtemp(dir=os.environ["MLXTUNE_CACHE"])
backend.on_cpu = lambda: False
profiler._SMALLEST_BLOCK_BYTES = 0
block_timer.BlockTimer._run = lambda _, call, __: 1e-4 * max(call.tile.inputs.size, {fill}[rank])
"""


@pytest.fixture
def launch():
    started = []

    def start(*arguments, **options):
        processes = launching.launch(*arguments, **options)
        started.extend(processes)
        return processes

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(processes):
    said = [process.communicate(timeout=60)[0] for process in processes]
    assert not any("Traceback" in text for text in said), said
    return [process.returncode for process in processes], said


def under_way(processes):
    next(line for line in processes[0].stdout if line.startswith("Iter 3"))
    return processes


def assert_same_run(folder, reference):
    assert error(weights(folder), weights(reference)) < 1e-5
    names, kinds = ("iter", "tokens", "loss"), ("step", "validation", "test")
    expected = figures(reference, names, kinds)
    assert figures(folder, names, kinds) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_mlx_launch_makes_the_updates_of_one_process(train, config_file, tmp_path):
    settings = SGD | {"iters": 6, "test": True, "train": True}
    train(adapter_path=str(tmp_path / "one"), **settings)
    launcher, port = Path(sys.executable).with_name("mlx.launch"), launching.free_ports(1)[0]
    ranks = [launcher, "--backend", "ring", "-n", "2", "-p", str(port), "--"]
    command = [sys.executable, "-m", "mlxtune", "lora", "-c", config_file(**settings)]
    said = subprocess.run([*ranks, *command], input="", capture_output=True, text=True, timeout=120)
    assert said.stdout.count("Iter 6: loss") == 1, said
    assert "Rank 1. It fits" in said.stdout + said.stderr
    assert metrics(tmp_path / "run", "start")[0]["ranks"] == 2
    assert_same_run(tmp_path / "run", tmp_path / "one")


@pytest.mark.slow
def test_a_run_resumes_with_other_ranks_and_only_the_first_writes(
    train, launch, config_file, tmp_path
):
    """In the middle of an update, and with more ranks than rows."""
    settings = SGD | {"batch_size": 2, "save_every": 3, "val_batches": 0}
    train(adapter_path=str(tmp_path / "one"), iters=10, **settings)

    def stop(event):
        if (event.event, event.iter) == ("step", 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train([stop], iters=10, **settings)
    elsewhere = dict.fromkeys((1, 2), ("--adapter-path", str(tmp_path / "other")))
    file = config_file(iters=8, resume=True, **settings)
    assert finish(launch(3, file, by_rank=elsewhere))[0] == [0, 0, 0]
    train(iters=10, resume=True, **settings)
    assert [start["ranks"] for start in metrics(tmp_path / "run", "start")] == [1, 3, 1]
    assert_same_run(tmp_path / "run", tmp_path / "one")
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_each_rank_measures_its_own_gpu_and_keeps_that_profile(launch, config_file, tmp_path):
    for iters, fill_tokens in ((2, [256, 512]), (4, [1024, 1024])):
        file = config_file(iters=iters, resume=True, val_batches=0)
        assert finish(launch(2, file, GPUS.format(fill=fill_tokens)))[0] == [0, 0]
        stored = Checkpoint.open(tmp_path / "run" / "checkpoint.safetensors")
        assert stored.done == iters
        assert [profile["tile_tokens"] for profile in stored.state["profiles"]] == [256, 512]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "number", "codes", "words"),
    [
        (1, signal.SIGTERM, [143, 143], "Rank 1 stopped the run"),
        (0, signal.SIGINT, [130, 130], "saved at iteration"),
        (1, signal.SIGKILL, [1, -9], "has died"),
        (1, signal.SIGSTOP, [1], "has not answered for 8 seconds"),
    ],
)
def test_one_rank_ends_the_others_at_a_checkpoint(
    train, launch, config_file, config, rank, number, codes, words
):
    timeout = {"rank_timeout": 8} if number == signal.SIGSTOP else {}
    processes = under_way(launch(2, config_file(**ENDLESS, **timeout)))
    processes[rank].send_signal(number)
    found, said = finish(processes[: len(codes)])
    assert found == codes
    assert words in said[0]
    done = metrics(config["adapter_path"], "step")[-1]["iter"]
    assert [s.iter for s in of_kind(train(resume=True, iters=done + 1), "step")] == [done + 1]


@pytest.mark.slow
def test_a_leak_on_one_rank_is_recorded_and_stops_all(launch, config_file, config):
    codes, said = finish(launch(2, config_file(**ENDLESS, memory_budget="900MB"), LEAK))
    assert codes == [75, 75]
    assert "Rank 1 stopped the run" in said[0]
    alarm = metrics(config["adapter_path"], "alarm")[0]
    assert (alarm["rank"], alarm["cause"]) == (1, "arrays")
    last = {kind: metrics(config["adapter_path"], kind)[-1]["iter"] for kind in ("step", "save")}
    assert last["step"] == last["save"] > alarm["iter"]


@pytest.mark.slow
def test_ranks_that_differ_are_refused(launch, config_file, config, tmp_path):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.texts(9))
    codes, said = finish(launch(2, config_file(), by_rank={1: ("--data", other, "--iters", "9")}))
    assert codes == [2, 2]
    assert "differ in iters, the training data" in said[0]
    assert not Path(config["adapter_path"]).exists()


@given(sizes=st.lists(st.integers(2, 2000), min_size=1, max_size=20), count=st.integers(1, 5))
def test_shares_are_disjoint_and_balanced(sizes, count):
    ranks, shares = Ranks(1), []
    for rank in range(count):
        ranks.rank, ranks.size = rank, count
        shares.append(ranks.share(sizes))
    assert sorted(index for share in shares for index in share) == list(range(len(sizes)))
    loads = [sum(sizes[index] for index in share) for share in shares]
    heaviest = shares[loads.index(max(loads))]
    assert max(loads) - min(loads) <= min(sizes[index] for index in heaviest)
