"""Block inputs and weights on disk."""

import json
import os
import resource
import shutil
import signal
import stat
from pathlib import Path

import mlx.core as mx
import psutil
import pytest
from mlx.utils import tree_flatten

import mlxtune
from mlxtune.device import meter
from mlxtune.engine import Plan, block
from mlxtune.grad import planned_step
from mlxtune.model import cpu, streaming
from tests import tiny, zoo
from tests.oracle import assert_same_step, error, peak, plain_step, ragged
from tests.runs import metrics, of_kind, weights

ON_DISK = Plan(True, 32, inputs_on_disk=True)
HEAVY = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 12}


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """77 MB of weights."""
    return tiny.save(tmp_path_factory.mktemp("models") / "heavy", **HEAVY)


def shard(folder):
    tensors = list(weights(folder, "model.safetensors").items())
    Path(folder, "model.safetensors").unlink()
    for number in range(3):
        mx.save_safetensors(f"{folder}/model-{number + 1}-of-3", dict(tensors[number::3]))
    return folder


def save_from_zoo(folder, name):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(zoo.config(name)))
    mx.save_safetensors(str(folder / "model"), dict(tree_flatten(zoo.model(name).parameters())))
    tiny.save_tokenizer(folder)
    return str(folder)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_inputs_on_disk_give_the_same_gradients(dtype):
    model, batch = tiny.adapted(tiny.model(dtype=dtype), dropout=0.2), ragged([70, 31])
    found = []
    for plan in (ON_DISK, Plan(True, 32)):
        mx.random.seed(0)
        found.append(planned_step(model, plan)(*batch))
    assert_same_step(*found, tolerance=1e-6)


def test_memory_for_a_token_does_not_depend_on_the_depth():
    def step_peak(depth, plan):
        model = tiny.adapted(tiny.model(num_hidden_layers=depth, hidden_size=128), rank=1)
        return peak(lambda: planned_step(model, plan)(*ragged([300])))

    deep = step_peak(16, ON_DISK)
    assert deep < 1.4 * step_peak(2, ON_DISK)
    assert deep < step_peak(16, Plan(True, 32)) / 1.5


def test_the_scratch_file_is_private_and_has_no_name(monkeypatch, tmp_path):
    found, backward = [], block.backward

    def look(*arguments):
        sizes = [os.fstat(fd) for fd in range(3, 200) if Path(f"/dev/fd/{fd}").exists()]
        found.extend(s for s in sizes if s.st_size == 3 * 64 * 32 * 4)
        assert not list(tmp_path.iterdir())
        return backward(*arguments)

    monkeypatch.setenv("MLXTUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(block, "backward", look)
    before = psutil.Process().num_fds()
    planned_step(tiny.adapted(tiny.model()), ON_DISK)(*ragged([65]))
    assert {(file.st_nlink, stat.S_IMODE(file.st_mode)) for file in found} == {(0, 0o600)}
    assert psutil.Process().num_fds() <= before


def test_room_on_the_disk_is_checked_first(train, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(mlxtune.OutOfMemoryError, match=r"Block inputs need .* has 1\.00 KB free"):
        train(offload="activations")


def test_a_full_disk_ends_in_a_saved_run(train, config):
    limits, rows = resource.getrlimit(resource.RLIMIT_FSIZE), tiny.texts(2, 600, 600)

    def fill_the_disk(event):
        if (event.event, event.iter) == ("step", 2):
            resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))

    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(mlxtune.MlxtuneError, match="Block inputs could not be kept"):
            train([fill_the_disk], rows, offload="activations")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert metrics(config["adapter_path"], "save")[-1]["iter"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ({}, {"grad_accumulation_steps": 3, "steps_per_eval": 4}),
        ({"bits": 4}, {"fine_tune_type": "dora"}),
        ({"bits": 4, "dtype": mx.bfloat16}, {"num_layers": 2}),
        ({"family": "qwen2"}, {"lora_parameters": {"keys": ["model.embed_tokens", "up_proj"]}}),
        ({"family": "qwen3_moe"}, {}),
        ({"family": "gemma4_text"}, {"grad_checkpoint": True}),  # It amplifies any other rounding.
        ({}, {"fine_tune_type": "full", "num_layers": 1}),
        ("cohere2", {}),
    ],
    ids=str,
)
def test_streamed_weights_make_the_same_run(train, tmp_path, monkeypatch, base, settings):
    if "dtype" in base:  # Unpacking all weights at once would round them to bfloat16.
        monkeypatch.setattr(cpu, "float32_fits", lambda *_: False)
    if isinstance(base, str):
        model = save_from_zoo(tmp_path / "model", base)
    else:
        model = shard(tiny.save(tmp_path / "model", **base))
    settings = {"model": model, "iters": 6, "optimizer": "sgd", "learning_rate": 0.02} | settings
    train(adapter_path=str(tmp_path / "start"), **settings | {"iters": 1, "learning_rate": 1e-30})
    streamed = train(offload="all", **settings)
    resident = train(offload="none", adapter_path=str(tmp_path / "resident"), **settings)
    assert of_kind(streamed, "plan")[0].weights_on_disk
    for kind in ("step", "validation"):
        found, expected = of_kind(streamed, kind), of_kind(resident, kind)
        assert [(e.iter, e.tokens) for e in found] == [(e.iter, e.tokens) for e in expected]
        assert [e.loss for e in found] == pytest.approx([e.loss for e in expected], rel=1e-4)
    start = weights(tmp_path / "start")
    found, expected = (
        {name: value - start[name] for name, value in weights(tmp_path / run).items()}
        for run in ("run", "resident")
    )
    assert error(found, expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_the_whole_model_is_never_in_memory(train, heavy, highest_bytes, kind):
    before = meter.active_bytes()
    events = train(model=heavy, offload="all", fine_tune_type=kind, batch_size=1, iters=2)
    assert highest_bytes() < 77e6 / 2
    first, second = of_kind(events, "step")
    assert first.active_bytes == second.active_bytes < before + 12e6


def test_an_update_reads_each_block_twice(train, monkeypatch):
    need = streaming.StreamedWeights.need
    loads = []

    def noting(loader, block, *arguments):
        loads.append(block)
        return need(loader, block, *arguments)

    def forget_the_probes(event):
        if event.event == "plan":
            loads.clear()

    monkeypatch.setattr(streaming.StreamedWeights, "need", noting)
    train([forget_the_probes], offload="all", iters=4, grad_accumulation_steps=4, val_batches=0)
    assert sum(block is not None for block in loads) == 2 * 2


def test_the_planner_turns_it_on_only_when_needed(cli, config_file, heavy, host):
    def plan(room, **settings):
        file = config_file(model=heavy, memory_budget=int(host + room), **settings)
        return json.loads(cli("plan", "-c", file, "--json")[1])

    roomy, tight = plan(400e6), plan(100e6)
    assert (roomy["weights_on_disk"], roomy["disk_bytes_per_step"]["read"]) == (False, 0)
    assert (tight["fits"], tight["weights_on_disk"]) == (True, True)
    assert not tight["plan"]["inputs_on_disk"]
    assert tight["disk_bytes_per_step"]["read"] == pytest.approx(2 * 77e6, rel=0.03)
    assert not plan(100e6, offload="none")["fits"]
    said = cli("plan", "-c", config_file(model=heavy, offload="all"))[1]
    assert "of weights stay on disk" in said
    assert "a step to disk" in said


def test_a_streamed_run_resumes_exactly(train, tmp_path):
    settings = {"offload": "all", "grad_accumulation_steps": 2, "lora_parameters": {"dropout": 0.1}}
    train(iters=8, adapter_path=str(tmp_path / "calm"), **settings)
    train(iters=4, **settings)
    train(iters=8, resume=True, **settings)
    assert error(weights(tmp_path / "run"), weights(tmp_path / "calm")) < 1e-6


def test_a_model_that_cannot_be_streamed_is_told_so(train, tmp_path):
    with pytest.raises(mlxtune.InputError, match=r"cannot be streamed .*once, in order"):
        train(model=save_from_zoo(tmp_path / "model", "iquestloopcoder"), offload="all")


def test_unpacking_on_the_cpu_is_the_quantized_product(monkeypatch):
    monkeypatch.setattr(cpu, "_WEIGHTS_AT_ONCE", 700)
    model, batch = tiny.adapted(tiny.model(bits=4)), ragged([40, 23])
    expected = plain_step(model, *batch)
    found = mlxtune.value_and_grad(cpu.float32_but_packed(model), tile_tokens=30)(*batch)
    assert_same_step(found, expected)


def overwrite(file, other):
    with file.open("r+b") as opened:
        opened.write(other.read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda file, other: other.replace(file),
        overwrite,
        lambda file, _: os.truncate(file, 1000),
        lambda file, _: file.unlink(),
    ],
    ids=["replaced", "overwritten", "truncated", "removed"],
)
def test_a_model_file_that_changes_in_a_step_is_not_trained_on(
    train, tmp_path, monkeypatch, change
):
    settings = {"model": tiny.save(tmp_path / "model"), "offload": "all", "val_batches": 0}
    file, other = tmp_path / "model" / "model.safetensors", tmp_path / "other.safetensors"
    original, backward, due = file.read_bytes(), block.backward, []
    mx.save_safetensors(other, {k: 2 * v for k, v in mx.load(file).items()}, {"format": "pt"})
    train([lambda _: file.chmod(0o600)], adapter_path=str(tmp_path / "calm"), **settings)

    def changing(*arguments):
        if due:
            due.clear()
            change(file, other)
        return backward(*arguments)

    def change_in_the_third_step(event):
        if (event.event, event.iter) == ("step", 2):
            due.append(True)

    monkeypatch.setattr(block, "backward", changing)
    with pytest.raises(mlxtune.InputError, match=r"model\.safetensors was changed or removed"):
        train([change_in_the_third_step], **settings)
    assert metrics(tmp_path / "run", "save")[-1]["iter"] == 2
    file.write_bytes(original)
    train(resume=True, **settings)
    assert error(weights(tmp_path / "run"), weights(tmp_path / "calm")) < 1e-6
