"""Steps and plans of real-size models in 4 bits and bfloat16, as dry runs under the twin."""

import functools
import gc
import logging

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxtune
import twin
from mlxtune.commands.bench.methods import _mlx_lm_step
from mlxtune.config import LoraParameters, load_config
from mlxtune.device import footprint
from mlxtune.engine import Batch, Plan, engine_for
from mlxtune.model.attach import attach
from mlxtune.model.streaming import StreamedWeights
from mlxtune.model.weights import hollow_model, materialize
from mlxtune.plan.estimated_costs import EstimatedCosts
from mlxtune.plan.extrapolation import ProbeRoom, Shape
from mlxtune.plan.measured_costs import MeasuredCosts
from mlxtune.session.preview import preview
from tests import tiny
from tests.oracle import assert_same_step, peak, plain_step, ragged
from tests.runs import of_kind
from twin import models

LLAMA = "Llama 3 8B"

pytestmark = pytest.mark.usefixtures("fresh_probes")


def with_adapters(name, adapt=lambda model: attach(model, "lora", 16, LoraParameters())):
    gc.collect()  # An earlier model must not go in the middle of a measurement.
    model = hollow_model(models.CONFIGS[name])
    model.update(tree_map(mx.zeros_like, model.parameters()))
    adapt(model)
    model.train()
    materialize(model)
    return model


def batch_of(rows, tokens):
    return Batch.pad([np.ones(tokens + 1, np.int32)] * rows, [np.ones(tokens + 1)] * rows)


@pytest.fixture
def llama(mac, tmp_path):
    """The settings of a run on one row of 4,096 tokens."""
    mac(dry=True)
    data = tiny.write_jsonl(tmp_path / "train.jsonl", tiny.texts(1, 4097, 4097))
    folder = models.save(tmp_path / "model", models.CONFIGS[LLAMA])
    sizes = {"batch_size": 1, "max_seq_length": 4097}
    return {"model": folder, "data": data, "cache_frozen": False} | sizes


@pytest.mark.parametrize("name", [LLAMA, "Qwen3-0.6B", "Qwen3-30B-A3B", "Gemma 3 4B", "Qwen3.5-9B"])
def test_the_plan_and_the_estimate(mac, request, name):
    mac(dry=True)
    model = with_adapters(name)
    engine = engine_for(model)
    batch = batch_of(2, 1024)
    tile = engine.profile.tile_tokens
    shape, room = Shape.of(batch), ProbeRoom(10**12, 10**12)
    for plan in (Plan(False, tile), Plan(True, tile), Plan(True, tile, keep_blocks=5)):
        real = peak(functools.partial(engine.step, batch, mx.sum, plan))
        assert MeasuredCosts(engine).step(plan, shape, room).bytes == pytest.approx(real, rel=0.02)
        if request.config.getoption("in_flight") == 10:  # The estimate is for the worst case.
            estimated = EstimatedCosts(model, 0).step(plan, shape, room).bytes
            assert estimated == pytest.approx(real, rel=0.15)


def test_the_default_takes_a_ninth_of_mlx_lms_memory_and_no_more_arithmetic(llama, train, tmp_path):
    def ours(rows):
        data = tiny.write_jsonl(tmp_path / f"{rows}.jsonl", tiny.texts(rows, 513, 513))
        flops = []

        def count(event):
            if event.event == "step":
                flops.append(twin.counts()["flops"])

        settings = {"data": data, "batch_size": rows, "tile_tokens": 512, "val_batches": 0}
        step = of_kind(train([count], **llama | settings, iters=2), "step")[-1]
        return step.peak_bytes - step.active_bytes, flops[1] - flops[0]

    our_bytes, our_flops = ours(4)
    assert ours(7)[0] == pytest.approx(our_bytes, rel=0.001)
    peer = with_adapters(
        LLAMA, lambda m: linear_to_lora_layers(m, 16, LoraParameters().model_dump())
    )
    before = twin.counts()["flops"]
    their_bytes = peak(lambda: _mlx_lm_step(peer, compiled=False)(np.ones((4, 513), np.int32)))
    assert our_bytes < 1.05e9 < their_bytes / 9
    assert our_flops == pytest.approx(twin.counts()["flops"] - before, rel=1e-4)


def test_a_step_waits_for_the_device_only_near_its_peak(mac):
    mac(dry=True)
    engine = engine_for(with_adapters(LLAMA))
    before = twin.counts()["waits"]
    engine.step(batch_of(1, 512), mx.sum, Plan(False, 512))
    assert twin.counts()["waits"] - before < 20  # It has 67 launches.


def test_running_ahead_leaves_room_for_large_gradients(mac):
    """In a full fine-tune, memory rises as the backward pass goes on."""
    mac(dry=True)
    model = hollow_model(models.CONFIGS["Qwen3-0.6B"] | {"quantization": None})
    model.update(tree_map(mx.zeros_like, model.parameters()))
    attach(model, "full", 16, LoraParameters())
    model.train()
    materialize(model)
    engine, batch, plan = engine_for(model), batch_of(1, 256), Plan(False, 256)
    planned = MeasuredCosts(engine).step(plan, Shape.of(batch), ProbeRoom(10**12, 10**12))
    assert planned.bytes == pytest.approx(peak(lambda: engine.step(batch, mx.sum, plan)), rel=0.02)


@pytest.mark.parametrize(
    ("rows", "tokens", "megabytes"), [(4, 128, 250), (4, 512, 420), (1, 4096, 680)]
)
def test_what_recomputing_needs(mac, rows, tokens, megabytes):
    mac(dry=True)
    engine, batch = engine_for(with_adapters(LLAMA)), batch_of(rows, tokens)
    assert peak(lambda: engine.step(batch, mx.sum, Plan(True, 512))) < megabytes * 1e6


def test_fewer_blocks_keep_their_activations_as_the_budget_shrinks(llama, train):
    kept = []
    for gigabytes in (12, 9):
        events = train(**llama, iters=1, val_batches=0, memory_budget=f"{gigabytes}GB")
        [plan], [step] = of_kind(events, "plan"), of_kind(events, "step")
        assert step.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.01)
        assert step.process_bytes < gigabytes * 1e9
        kept.append(plan.keep_blocks)
    assert 16 > kept[0] > kept[1] > 0


@pytest.mark.worst_case
def test_the_frozen_cache_comes_before_streaming_and_is_advised(llama, train, monkeypatch):
    def noting(loader, block, *following):
        reads.append(block)
        need(loader, block, *following)

    def forget_reads_at_the_start(event):
        if event.event == "start":
            reads.clear()

    reads = []
    need = StreamedWeights.need
    monkeypatch.setattr(StreamedWeights, "need", noting)
    settings = llama | {"memory_budget": "4GB", "iters": 1, "val_batches": 0}
    assert "cache_frozen: auto" in preview(load_config(settings | {"offload": "none"})).changes
    events = train([forget_reads_at_the_start], **settings | {"cache_frozen": "auto"})
    [plan], [step] = of_kind(events, "plan"), of_kind(events, "step")
    assert (plan.cached_blocks, plan.weights_on_disk, reads) == (16, False, [])
    assert step.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.01)
    assert step.process_bytes < 4e9


@pytest.mark.worst_case
def test_the_plans_time_leaves_out_a_cold_start(llama, train, monkeypatch):
    def compiling(*arguments):
        """As on Metal, where a kernel is chosen by size and compiled when it is first needed."""
        if (shapes := str([x.shape for x in arguments])) not in seen:
            seen.add(shapes)
            twin.clock(sleep=0.5)
        return sigmoid(*arguments)

    seen, sigmoid = set(), mx.sigmoid
    monkeypatch.setattr(mx, "sigmoid", compiling)
    with twin.modelled_time():
        planned = preview(load_config(llama | {"iters": 100, "val_batches": 0})).seconds
        last = of_kind(train(**llama, iters=3, val_batches=0), "step")[-1]
    assert planned == pytest.approx(100 * last.seconds, rel=0.1)


@pytest.mark.worst_case
def test_a_plan_with_room_to_spare_costs_a_fraction_of_a_step(llama, train):
    def note(event):
        if event.event in ("plan", "step"):
            flops.append(twin.counts()["flops"])

    flops = [twin.counts()["flops"]]
    train([note], **llama, iters=1, val_batches=0)
    planning, step = np.diff(flops)
    assert planning < step / 4


@pytest.mark.worst_case
@pytest.mark.parametrize("case", [(16, 150), (16, 2048), (32, 2048)], ids=str)
def test_a_lagging_footprint_changes_nothing(mac, llama, train, monkeypatch, case):
    gibibytes, longest = case
    monkeypatch.setattr(footprint, "LAG_SECONDS", 6)
    settings = llama | {"data": None, "batch_size": 4, "iters": 4, "steps_per_eval": 2}
    settings |= {
        "train_data": tiny.texts(16, 20, longest),
        "valid_data": tiny.texts(4, 20, longest),
    }
    plans = []
    for lag_seconds in (0, 5):
        mac(dry=True, mac="M4 Max", gibibytes=gibibytes, lag_seconds=lag_seconds)
        with twin.modelled_time():
            events = train(**settings)
        assert not of_kind(events, "alarm")
        [plan] = of_kind(events, "plan")
        plans.append((plan.recompute, plan.part_tokens, plan.keep_tokens, plan.keep_blocks))
    assert plans[0] == plans[1]


@pytest.mark.worst_case
def test_a_budget_above_metals_recommendation_is_named(mac, train, caplog):
    mac(dry=True, gibibytes=16)
    with caplog.at_level(logging.WARNING):
        train(memory_budget="11GB", iters=1)
        assert "Metal recommends" not in caplog.text
        train(memory_budget="16GB", iters=1)
    assert "above the 11.5 GB that Metal recommends" in caplog.text


@pytest.mark.worst_case
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-4),
        # Each token goes to all four experts. With fewer, rounding changes a choice or two.
        ({"family": "qwen3_moe", "bits": 4, "dtype": mx.bfloat16, "num_experts_per_tok": 4}, 0.05),
    ],
)
def test_a_gpus_choices_give_the_gradients_of_plain_autodiff(settings, tolerance, recompute):
    model, batch = tiny.adapted(tiny.model(head_dim=64, **settings)), ragged([45, 20])
    found = mlxtune.value_and_grad(model, recompute=recompute, tile_tokens=20)(*batch)
    assert_same_step(found, plain_step(model, *batch), tolerance)
