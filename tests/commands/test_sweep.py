"""`mlxtune sweep`, against runs that go through on their own."""

import math
from pathlib import Path

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.commands.sweep import halving
from mlxtune.config import load_config
from mlxtune.frozen.cache import FrozenCache
from mlxtune.session.session import Session
from tests import tiny
from tests.runs import metrics, weights

GRID = "--grid", "learning_rate=1e-6,3e-3,1e-4,1e30"


@pytest.fixture
def file(config_file):
    return config_file(iters=10, lr_schedule="cosine", num_layers=1)


def steps_by_run(home):
    return {run.name: len(metrics(run, "step")) for run in sorted(home.iterdir()) if run.is_dir()}


def test_the_winner_ends_as_if_it_had_run_alone(cli, file, config, tmp_path, monkeypatch):
    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path / "cache"))
    fill = FrozenCache.fill
    filled = []

    def noting_the_store(cache, *arguments):
        filled.append(cache.store)
        return fill(cache, *arguments)

    monkeypatch.setattr(FrozenCache, "fill", noting_the_store)
    code, out, said = cli("sweep", "-c", file, *GRID)
    home = Path(config["adapter_path"])
    assert code == 0, said
    assert list(steps_by_run(home).values())[:3] == [2, 10, 7]
    assert "learning_rate=1.0e+30  2 of 10     diverged" in out
    assert len(set(map(id, filled))) == 1
    best = load_config(home / "best.yaml")
    assert best.learning_rate == 3e-3
    alone = {"adapter_path": str(tmp_path / "alone"), "cache_frozen": True}
    expected = weights(mlxtune.train(best.model_copy(update=alone), quiet=True).adapter_path)
    assert all(mx.array_equal(expected[k], v) for k, v in weights(best.adapter_path).items())
    assert "0.003" in (home / "comparison.html").read_text()


@pytest.mark.slow
def test_it_resumes_and_repeats_nothing(cli, file, config, monkeypatch):
    forward_backward = Session.forward_backward
    calls = 0

    def interrupted(*arguments, **options):
        nonlocal calls
        calls += 1
        if calls in (4, 9):
            raise KeyboardInterrupt
        return forward_backward(*arguments, **options)

    monkeypatch.setattr(Session, "forward_backward", interrupted)
    grid = "--grid", "learning_rate=1e-6,3e-3", "lora_parameters.rank=2"
    assert [cli("sweep", "-c", file, *grid)[0] for _ in range(4)] == [130, 130, 0, 0]
    assert list(steps_by_run(Path(config["adapter_path"])).values()) == [5, 10]
    assert calls == 15 + 2
    code, _, said = cli("sweep", "-c", file, *grid, "--iters", 2)
    assert code == 2
    assert "other settings" in said
    assert cli("sweep", "-c", file, *grid, "--iters", 2, "--overwrite")[0] == 0
    assert list(steps_by_run(Path(config["adapter_path"])).values()) == [1, 2]


def test_a_sweep_of_the_first_format_is_resumed(cli, stored_copy):
    stored_copy("sweep1")
    assert cli("sweep", "-c", "run.yaml", "--grid", "learning_rate=1e-6,1e-2")[0] == 0
    assert steps_by_run(Path("run"))["2-learning_rate=0.01"] == 8
    assert [start["iter"] for start in metrics("run/2-learning_rate=0.01", "start")] == [0, 4]
    assert load_config("run/best.yaml").learning_rate == 1e-2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["learning_rate"], "a key and its values"),
        (["learning_rat=1,2"], "learning_rate"),
        (["learning_rate=1,fast"], "fast"),
        (["rank=2,2"], "given twice"),
        (["adapter_path=a,b"], "sets adapter_path itself"),
        (["max_seq_length=12,64"], "changes the validation rows"),
        (["rank=2,4", "--val-batches", 0], "no validation set"),
        ([f"{key}=1,2,3,4,5" for key in ("rank", "seed", "iters")], "125 combinations"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_runs(cli, file, config, arguments, words):
    code, _, said = cli("sweep", "-c", file, "--grid", *arguments)
    assert code == 2, said
    assert words in said
    assert not Path(config["adapter_path"]).exists()


def test_six_candidates_cost_under_half_of_the_grid():
    done = {}

    def loss_at(candidate, share):
        done[candidate] = share
        return abs(candidate - 3.9)

    assert halving.winner(range(6), loss_at) == 4
    assert done[4] == 1
    assert sum(done.values()) < 0.42 * 6


def test_one_that_fails_late_gives_way_to_one_that_was_dropped():
    assert halving.winner(range(4), lambda n, share: math.inf if n < 2 and share > 0.9 else n) == 2
    assert halving.winner(range(3), lambda *_: math.inf) is None


def test_the_winners_best_adapter_is_named_if_it_is_not_the_last(cli, config_file, tmp_path):
    """It learns one letter and is validated on another, so after a first gain it gets worse."""
    for split, letter in {"train": "a", "valid": "b"}.items():
        tiny.write_jsonl(tmp_path / "rows" / f"{split}.jsonl", [{"text": f"xxxx{letter * 2}"}] * 2)
    file = config_file(data=str(tmp_path / "rows"), iters=60, steps_per_eval=5)
    code, _, said = cli("sweep", "-c", file, "--grid", "learning_rate=1e-7,3e-3")
    named = Path(said.partition("mlxtune eval ")[2].strip())
    assert (code, named.name) == (0, "best")
    losses = [event["loss"] for event in metrics(named.parent, "validation")]
    assert min(losses) < losses[-1]
