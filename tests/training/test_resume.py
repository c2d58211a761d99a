"""A resumed run is the run that was never interrupted."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm import load

import mlxtune
from mlxtune.session import checksums
from tests import tiny
from tests.oracle import error
from tests.runs import contents, metrics, of_kind, weights

INTRICATE = {
    "iters": 20,
    "grad_accumulation_steps": 3,
    "lora_parameters": {"dropout": 0.2},
    "lr_schedule": {"name": "cosine_decay", "arguments": [1e-3, 4], "warmup": 2},
    "max_grad_norm": 1.0,
    "steps_per_eval": 5,
    "save_every": 2,
    "grad_checkpoint": True,
    "tile_tokens": 24,
}
# Only the CPU back end promises the same bits twice.
TOLERANCE = 0 if mx.default_device() == mx.cpu else 1e-3


class PowerCutError(Exception):
    pass


def fail_at(iteration, kind="step"):
    def callback(event):
        if (event.event, event.iter) == (kind, iteration):
            raise PowerCutError

    return callback


def assert_same_run(folder, reference):
    for name in ("adapters.safetensors", "best/adapters.safetensors"):
        assert error(weights(folder, name), weights(reference, name)) <= TOLERANCE
    for kind in ("step", "validation", "end"):
        found, expected = metrics(folder, kind), metrics(reference, kind)
        assert [line["iter"] for line in found] == [line["iter"] for line in expected]
        losses = [line.get("loss", 0) for line in expected]
        assert [line.get("loss", 0) for line in found] == pytest.approx(losses, TOLERANCE, 0)


@pytest.fixture
def unfinished(train):
    with pytest.raises(PowerCutError):
        train([fail_at(2)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "adafactor"},
        {"optimizer": "muon", "fine_tune_type": "dora"},
        {"optimizer": "sgd", "fine_tune_type": "full", "grad_checkpoint": False},
        {"fine_tune_type": "full", "cpu_float32": False, "model": mx.bfloat16},
    ],
    ids=str,
)
def test_an_exception_saves_the_run_and_it_resumes_exactly(train, tmp_path, one_block, settings):
    settings = INTRICATE | {"iters": 11, "save_every": 100, "model": one_block} | settings
    dtype = settings["model"]
    if isinstance(dtype, mx.Dtype):
        settings["model"] = tiny.save(tmp_path / "half", dtype=dtype, num_hidden_layers=1)
    train(adapter_path=str(tmp_path / "calm"), **settings)
    for stop in (fail_at(4), fail_at(5), fail_at(10, "validation")):
        with pytest.raises(PowerCutError):
            train([stop], resume=True, **settings)
    assert [step.iter for step in of_kind(train(resume=True, **settings), "step")] == [11]
    assert_same_run(tmp_path / "run", tmp_path / "calm")


def start(file, *flags):
    """With default signals: a shell's background job, or nohup, would pass on ignored ones."""
    code = """if True:
        import signal, sys, mlxtune.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        sys.exit(mlxtune.cli.main())"""
    command = [sys.executable, "-c", code, "lora", "-c", file, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_killed_at_random_moments(train, config_file, tmp_path):
    settings = INTRICATE | {"iters": 40, "steps_per_report": 1}
    train(adapter_path=str(tmp_path / "calm"), **settings)
    rng = random.Random(0)
    for _ in range(3):
        with start(config_file(**settings), "--resume") as run:
            for _ in range(rng.randint(1, 8)):
                run.stdout.readline()
            time.sleep(rng.uniform(0, 0.03))
            run.kill()
    train(resume=True, **settings)
    assert len({start["iter"] for start in metrics(tmp_path / "run", "start")}) > 1
    assert_same_run(tmp_path / "run", tmp_path / "calm")
    assert not list((tmp_path / "run").rglob(".partial*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 143)]
)
def test_a_signal_saves_first(train, config_file, config, number, code):
    with start(config_file(iters=3000, save_every=3000, steps_per_report=3)) as run:
        next(line for line in run.stdout if line.startswith("Iter 3"))
        run.stdout.close()  # As when the terminal goes away.
        run.send_signal(number)
    assert run.returncode == code
    done = metrics(config["adapter_path"], "step")[-1]["iter"]
    assert [s.iter for s in of_kind(train(resume=True, iters=done + 1), "step")] == [done + 1]


def test_a_library_call_raises_after_a_signal_and_puts_the_handler_back(train, config):
    def terminate(event):
        if event.event == "step":
            os.kill(os.getpid(), signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(mlxtune.MlxtuneError, match="SIGTERM"):
        train([terminate])
    assert signal.getsignal(signal.SIGTERM) is before
    assert metrics(config["adapter_path"], "save")[-1]["iter"] == 1


def test_a_finished_run_can_be_made_longer(train, tmp_path):
    train(iters=8, steps_per_eval=4, adapter_path=str(tmp_path / "calm"))
    train(iters=4, steps_per_eval=4)
    train(iters=8, steps_per_eval=4, resume=True)
    assert not of_kind(train(iters=8, steps_per_eval=4, resume=True), "step")
    assert_same_run(tmp_path / "run", tmp_path / "calm")


def test_an_unfinished_run_is_not_lost_by_accident(unfinished, cli, config_file, config):
    before = contents(config["adapter_path"])
    code, _, said = cli("lora", "-c", config_file())
    assert code == 2
    assert "--resume" in said
    assert "--overwrite" in said
    assert contents(config["adapter_path"]) == before
    assert cli("lora", "-c", config_file(), "--overwrite")[0] == 0
    assert (Path(config["adapter_path"]) / "earlier-1" / "checkpoint.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_data": tiny.texts(5)}, "training data has changed"),
        ({"max_seq_length": 20}, "training data has changed"),
        ({"lora_parameters": {"rank": 2}}, "rank was 8 and is now 2"),
        ({"num_layers": 1}, "num_layers"),
        ({"batch_size": 3}, "batch_size was 2"),
        ({"iters": 1}, "2 are done"),
    ],
)
def test_a_different_run_is_refused(unfinished, train, config, change, message):
    before = contents(config["adapter_path"])
    with pytest.raises(mlxtune.InputError, match=message):
        train(resume=True, **change)
    assert contents(config["adapter_path"]) == before


def test_a_model_may_move_but_not_change(unfinished, train, config, tmp_path):
    moved = str(shutil.copytree(config["model"], tmp_path / "moved"))
    train(resume=True, model=moved)
    tensors = {name: -value for name, value in weights(moved, "model.safetensors").items()}
    mx.save_safetensors(f"{moved}/model.safetensors", tensors, {"format": "pt"})
    with pytest.raises(mlxtune.InputError, match="model has changed"):
        train(resume=True, model=moved, iters=6)


def test_a_damaged_checkpoint_is_refused_and_nothing_is_touched(unfinished, train, config):
    file = Path(config["adapter_path"]) / "checkpoint.safetensors"
    whole = file.read_bytes()
    middle = len(whole) // 2
    damaged = [
        b"",
        whole[:-1000],
        whole[:middle] + bytes(4096) + whole[middle + 4096 :],
        whole[:-1] + bytes([whole[-1] ^ 1]),
        whole.replace(rb"done\": 2", rb"done\": 3"),
        whole.replace(b"mlxtune_sha256", b"mlxtune_sha257"),
        whole.replace(b'version":"4"', b'version":"3"'),
    ]
    for content in damaged:
        assert content != whole
        file.write_bytes(content)
        before = contents(config["adapter_path"])
        with pytest.raises(
            mlxtune.InputError, match=r"checkpoint.safetensors is damaged.*overwrite=True"
        ):
            train(resume=True)
        assert contents(config["adapter_path"]) == before


def test_the_stored_plan_is_kept(unfinished, train, config):
    file = str(Path(config["adapter_path"]) / "checkpoint.safetensors")
    tensors, metadata = mx.load(file, return_metadata=True)
    mx.eval(tensors)
    plan = {"recompute": True, "tile_tokens": 64, "part_tokens": 50, "inputs_on_disk": True}
    metadata["state"] = json.dumps(json.loads(metadata["state"]) | {"plan": plan})
    checksums.save(Path(file), tensors, metadata)
    assert vars(of_kind(train(resume=True), "plan")[0]).items() >= plan.items()


def test_two_runs_cannot_share_a_folder(train):
    def second_run(event):
        if event.event == "step":
            with pytest.raises(mlxtune.InputError, match="Another run"):
                train(overwrite=True)

    assert len(of_kind(train([second_run]), "step")) == 4


def test_save_total_limit(train, config):
    train(iters=5, save_every=1, save_total_limit=2)
    names = sorted(path.name[:7] for path in Path(config["adapter_path"]).glob("0*"))
    assert names == ["0000004", "0000005"]


def test_early_stopping_keeps_the_best_adapter(train, config):
    data = {"train_data": [{"text": "aaab aaab"}], "valid_data": [{"text": "aaa gfedc"}]}
    events = train(iters=200, steps_per_eval=2, save_every=2, early_stopping_patience=3, **data)
    scores = of_kind(events, "validation")
    best = min(scores, key=lambda score: score.loss)
    assert 0 < best.iter == scores[-4].iter
    assert events[-1].iter == scores[-1].iter < 200
    folder = Path(config["adapter_path"])
    numbered = weights(folder, f"{best.iter:07d}_adapters.safetensors")
    assert error(weights(folder / "best"), numbered) == 0
    assert "lora_a" in load(config["model"], adapter_path=folder / "best")[0].layers[0].mlp.up_proj
