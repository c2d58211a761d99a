"""The plan says beforehand what a run will need."""

import json
import re
import sys
from pathlib import Path

import pytest

import mlxtune
from mlxtune.device import backend, system
from mlxtune.engine import Engine
from tests import tiny
from tests.runs import of_kind

WIDE = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 8, "vocab_size": 4000}
LLAMA_8B = tiny.config(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=128256,
    max_position_embeddings=131072,
    quantization={"group_size": 64, "bits": 4},
)


@pytest.fixture(autouse=True)
def without_arithmetic(request):
    """Under the twin, a dry run has the same peaks. Only a test of losses needs real numbers."""
    if "losses" not in request.keywords and "twin.plugin" in sys.modules:
        request.getfixturevalue("mac")(dry=True)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "wide", **WIDE)


@pytest.fixture
def late_long_row(tmp_path):
    rows = tiny.texts(7, 20, 60) + tiny.texts(1, 300, 300)
    return tiny.write_jsonl(tmp_path / "long" / "train.jsonl", rows)


@pytest.fixture
def step_sizes(monkeypatch):
    """The width and the positions of each batch that the engine runs, including the probes."""
    step = Engine.start
    sizes = []

    def noting(engine, batch, *arguments):
        sizes.append((batch.width, batch.positions))
        return step(engine, batch, *arguments)

    monkeypatch.setattr(Engine, "start", noting)
    return sizes


def within(share):
    """These tests also run under the Metal twin, where a peak repeats and so is held to `share`.

    On a busy CPU, a tiny model's peak moves by a tenth with how far MLX's worker thread lags.
    """
    return 0.15 if backend.on_cpu() else share


def highest_peak(events):
    return max(event.peak_bytes for event in events if event.event in ("step", "validation"))


@pytest.mark.parametrize("grad_checkpoint", [True, False])
def test_the_peak_is_predicted(train, wide, late_long_row, grad_checkpoint):
    events = train(model=wide, data=late_long_row, grad_checkpoint=grad_checkpoint)
    [plan] = of_kind(events, "plan")
    assert plan.recompute == grad_checkpoint
    assert plan.peak_bytes == pytest.approx(highest_peak(events), rel=within(0.05))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_the_peak_is_predicted_where_gradients_outweigh_rows(train, wide, optimizer):
    rows = {"train_data": tiny.texts(2, 10, 10), "val_batches": 0, "grad_checkpoint": True}
    events = train(model=wide, fine_tune_type="full", optimizer=optimizer, iters=2, **rows)
    assert of_kind(events, "plan")[0].peak_bytes == pytest.approx(
        highest_peak(events), rel=within(0.05)
    )


@pytest.mark.slow
def test_validation_is_covered(train, wide):
    events = train(model=wide, valid_data=tiny.texts(1, 2000, 2000), iters=1, batch_size=1)
    [step] = of_kind(events, "step")
    assert highest_peak(events) - step.active_bytes > 2 * (step.peak_bytes - step.active_bytes)
    assert of_kind(events, "plan")[0].peak_bytes == pytest.approx(
        highest_peak(events), rel=within(0.1)
    )


@pytest.mark.slow
@pytest.mark.losses
def test_smaller_budgets_give_leaner_plans_and_the_same_run(train, wide, host):
    plans, losses, rows = [], [], tiny.texts(2, 300, 300)
    for room in (400e6, 68e6, 54e6):
        settings = {"iters": 2, "tile_tokens": 256, "memory_budget": int(host + room)}
        events = train(model=wide, train_data=rows, **settings)
        [plan] = of_kind(events, "plan")
        assert highest_peak(events) < plan.process_bytes - host < room
        plans.append((plan.recompute, plan.part_tokens, plan.keep_blocks))
        losses.append([step.loss for step in of_kind(events, "step")])
    assert [plan[:2] for plan in plans[:2]] == [(False, 299), (True, 299)]
    assert plans[1][2] > plans[2][2]
    assert all(found == pytest.approx(losses[0], rel=1e-4) for found in losses)


@pytest.mark.losses
def test_only_rows_that_would_not_fit_are_recomputed(train, wide, late_long_row, host, monkeypatch):
    ran, step = [], Engine.start

    def record(engine, batch, loss, plan, seed):
        ran.append((batch.width, plan.recompute))
        return step(engine, batch, loss, plan, seed)

    def start(event):
        if event.event == "start":
            monkeypatch.setattr(Engine, "start", record)

    roomy = train(model=wide, data=late_long_row)
    events = train([start], model=wide, data=late_long_row, memory_budget=host + 68_000_000)
    assert {recomputed for width, recomputed in ran if width > 100} == {True}
    assert {recomputed for width, recomputed in ran if width <= 100} == {False}
    assert highest_peak(events) < of_kind(events, "plan")[0].process_bytes - host < 68e6
    losses = [[step.loss for step in of_kind(run, "step")] for run in (roomy, events)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_a_shared_prefix_is_planned_for_once(train, wide):
    peaks = []
    for start in ("{}" + "tools " * 50, "tools " * 50 + "{}"):
        rows = [{"prompt": start.format(n), "completion": "ab" * (5 + n)} for n in range(4)]
        settings = {"batch_size": 4, "iters": 1, "mask_prompt": True, "tile_tokens": 2048}
        events = train(model=wide, train_data=rows, **settings)
        peaks.append(highest_peak(events))
        assert of_kind(events, "plan")[0].peak_bytes == pytest.approx(peaks[-1], rel=0.15)
    assert peaks[1] < peaks[0] / 2


def test_the_longest_row_need_not_be_in_the_heaviest_batch(train, wide, step_sizes):
    """No batch is as long as the one and as heavy as the other, so none is planned for."""
    rows = tiny.texts(2, 300, 300) + [{"text": "a" * length} for length in (495, 499)]
    settings = {"iters": 2, "val_batches": 0, "seed": 7, "grad_checkpoint": True}
    events = train(model=wide, train_data=rows, tile_tokens=1024, **settings)
    (heavy_width, heavy_positions), (long_width, long_positions) = sorted(step_sizes[-2:])
    assert heavy_width < long_width
    assert heavy_positions > long_positions
    probes = step_sizes[:-2]
    assert not any(
        width > heavy_width and positions > long_positions for width, positions in probes
    )
    assert of_kind(events, "plan")[0].peak_bytes == pytest.approx(
        highest_peak(events), rel=within(0.02)
    )


def test_a_model_that_cannot_share_a_prefix_is_planned_without(train, tmp_path):
    """Past its trained length, a dynamic RoPE needs whole rows."""
    rope = {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "max_position_embeddings": 64}
    rows = [{"text": "tools " * 40 + "abcd" * (5 + n)} for n in range(4)]
    model = tiny.save(tmp_path / "dynamic", **WIDE, **rope)
    events = train(model=model, train_data=rows, valid_data=rows, batch_size=4, iters=1)
    assert of_kind(events, "plan")[0].peak_bytes == pytest.approx(highest_peak(events), rel=0.15)


@pytest.mark.slow
def test_what_cannot_fit_is_refused_and_each_suggestion_works(
    cli, config, config_file, wide, tmp_path, host
):
    data = tiny.write_jsonl(tmp_path / "d" / "train.jsonl", tiny.texts(1, 1000, 1000))
    settings = {"model": wide, "data": data, "batch_size": 1, "tile_tokens": 128, "iters": 1}
    settings |= {"memory_budget": host + 48_000_000, "offload": "none"}
    code, _, said = cli("lora", "-c", config_file(**settings))
    assert code == 75
    assert not Path(config["adapter_path"]).exists()
    changes = dict(re.findall(r"^  (\w+): (\w+)$", said, re.MULTILINE))
    assert changes.keys() >= {"max_seq_length", "memory_budget"}
    for key, value in changes.items():
        assert cli("plan", "-c", config_file(**settings | {key: value}))[0] == 0, key


@pytest.mark.slow
def test_planning_stays_within_the_budget(train, wide, host, highest_bytes):
    rows = tiny.texts(8, 2000, 2000)
    with pytest.raises(mlxtune.OutOfMemoryError, match="does not fit"):
        train(model=wide, train_data=rows, batch_size=8, memory_budget=host + 42_000_000)
    assert 5e6 < highest_bytes() < 42e6


def test_a_stream_is_planned_for_the_rows_that_it_has(train, wide, late_long_row, step_sizes):
    settings = {"streaming": True, "shuffle_buffer": 2, "val_batches": 0}
    train(model=wide, data=late_long_row, iters=1, **settings)
    assert max(width for width, _ in step_sizes) < 60
    events = train(model=wide, data=late_long_row, iters=4, **settings)
    assert max(step.seq_len for step in of_kind(events, "step")) == 300


def test_low_free_memory_is_no_reason_to_refuse_or_wait(train, monkeypatch, caplog):
    monkeypatch.setattr(system, "available_bytes", lambda: 10**6)
    events = train()
    assert of_kind(events, "plan")[-1].recompute
    assert len(of_kind(events, "step")) == 4
    assert "Other programs" in caplog.text


def test_the_plan_command_names_the_longest_batch(cli, config, config_file, late_long_row):
    file = config_file(data=late_long_row)
    code, shown, _ = cli("plan", "-c", file)
    assert code == 0
    for part in ("weights", "optimizer", "working set", "host", "saving", "Time: roughly"):
        assert part in shown
    assert f"2 x 300 tokens ({late_long_row}:8, " in shown
    plan = json.loads(cli("plan", "-c", file, "--json")[1])
    assert (plan["fits"], plan["estimate"]) == (True, False)
    assert plan["peak_bytes"] < plan["process_bytes"] == sum(plan["parts"].values())
    assert not Path(config["adapter_path"]).exists()


def test_config_json_alone_gives_an_estimate(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "ceiling_bytes", lambda: 8 * 10**9)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))

    def plan(*flags):
        code, shown, _ = cli("plan", "--model", tmp_path, "--json", *flags)
        assert (code == 0) == json.loads(shown)["fits"]
        return json.loads(shown)

    found = plan("--memory-budget", "16GB")
    assert found["fits"]
    assert found["estimate"]
    assert found["budget_bytes"] == 16e9
    assert found["parts"]["weights"] == pytest.approx(8.03e9 * 4.5 / 8, rel=0.01)
    longest = found["max_seq_length_in_memory"]
    assert longest < found["max_seq_length"] == 131072
    in_memory = ("--memory-budget", "16GB", "--offload", "none", "--cache-frozen", "false")
    in_memory += ("--max-seq-length",)
    assert plan(*in_memory, longest)["fits"]
    assert not plan(*in_memory, longest * 11 // 10)["fits"]
    assert plan("--memory-budget", "4GB")["frozen_cache"]["blocks"] == 16
    assert plan("--memory-budget", "4GB", "--cache-frozen", "false")["weights_on_disk"]
    assert not plan("--memory-budget", "500MB")["fits"]


SCANS = {"family": "qwen3_5", "linear_key_head_dim": 64, "linear_value_head_dim": 64}


@pytest.mark.parametrize("grad_checkpoint", [True, False])
@pytest.mark.parametrize("sizes", [WIDE, SCANS], ids=["attention", "recurrent"])
def test_the_estimate_is_near_the_measurement(cli, tmp_path, sizes, grad_checkpoint):
    (tmp_path / "config.json").write_text(json.dumps(tiny.config(**sizes, dtype="float32")))
    flags = ("--json", "--max-seq-length", 300, "--batch-size", 1, "--iters", 1)
    if grad_checkpoint:
        flags += ("--grad-checkpoint",)
    folders = tmp_path, tiny.save(tmp_path / "model", **sizes)
    guess, real = (json.loads(cli("plan", "--model", m, *flags)[1]) for m in folders)
    steps = [plan["peak_bytes"] - plan["parts"]["weights"] for plan in (guess, real)]
    assert steps[0] == pytest.approx(steps[1], rel=0.4)
