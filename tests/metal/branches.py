"""The paths that mlx-lm and mlx-vlm take only on Metal, through kernels that have no gradient."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

import mlxtune
import twin
from mlxtune.engine import Batch, Engine, Plan, engine_for
from mlxtune.generation.decoder import Decoder
from mlxtune.grad import of_logprobs
from mlxtune.plan.extrapolation import ProbeRoom, Shape
from mlxtune.plan.measured_costs import MeasuredCosts
from tests import tiny, zoo
from tests.oracle import assert_same_step, error, padded, plain_step, ragged
from tests.vision import tiny as tiny_vision
from twin import custom_kernels, models

pytestmark = [pytest.mark.worst_case, pytest.mark.usefixtures("fresh_probes")]

SCANS = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}  # The least that the kernel takes.


@pytest.fixture
def kernels(monkeypatch):
    """The names of the custom kernels that are called."""

    def noting(name):
        names.add(name)
        return stand_in(name)

    names, stand_in = set(), custom_kernels._stand_in
    monkeypatch.setattr(custom_kernels, "_stand_in", noting)
    return names


@pytest.fixture
def gated_delta(config, tmp_path):
    return config | {"model": tiny.save(tmp_path / "model", "qwen3_5", **SCANS)}


def test_a_custom_kernel_is_one_operation_with_no_gradient():
    from mlx_lm.models.gated_delta import gated_delta_kernel

    def scan(q):
        return gated_delta_kernel(q, q, q, gates, gates, state)[0]

    q, gates, state = mx.ones((1, 5, 2, 32)), mx.ones((1, 5, 2)), mx.zeros((1, 2, 32, 32))
    mx.eval(q, gates, state)
    before = twin.counts()["kernels"]
    mx.eval(scan(q))
    assert twin.counts()["kernels"] == before + 1
    with pytest.raises(ValueError, match="Not implemented for CustomKernel"):
        mx.grad(lambda q: scan(q).sum())(q)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("qwen3_5", "gated_delta_step"),
        ("kimi_linear", "gated_delta_step_vec"),
        ("kimi_k3", "attnres_mix"),
        ("mamba2", "ssm_kernel"),
        ("rwkv7", "wkv7_kernel"),
    ],
)
def test_a_stand_in_has_the_values_of_the_librarys_plain_path(name, kernel, kernels, monkeypatch):
    def decoded():
        cache = make_prompt_cache(model)
        return [model(mx.array([tokens]), cache=cache) for tokens in ([5, 6, 7], [8], [9])]

    monkeypatch.setattr(zoo, "SIZES", zoo.SIZES | SCANS)
    monkeypatch.setitem(zoo._LINEAR, "head_dim", 32)
    model = zoo.model(name)
    with monkeypatch.context() as patch:
        patch.setattr(mx.metal, "is_available", lambda: False)
        expected = decoded()
    assert not kernels
    model.eval()
    assert error(decoded(), expected) < 1e-4
    assert kernel in kernels


def test_rwkv7_trains_although_it_takes_its_kernel_in_any_mode(monkeypatch):
    model, batch = tiny.adapted(zoo.model("rwkv7")), ragged([24])
    found = mlxtune.value_and_grad(model, tile_tokens=12)(*batch)
    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    assert_same_step(found, plain_step(model, *batch))


def test_a_step_differentiates_a_model_that_was_left_in_evaluation_mode():
    model, (tokens, weights) = tiny.adapted(tiny.model("qwen3_5", **SCANS)), ragged([24])
    batch = Batch.pad(list(tokens), list(weights))
    found = engine_for(model.train(False)).step(batch, of_logprobs(weights), Plan(False, 24))
    assert error(found.grads, plain_step(model.train(), tokens, weights)[1]) < 3e-4


@pytest.mark.parametrize("use", ["generate", "logprobs", "validation"])
def test_a_gated_delta_model_plans_again_after_inference(gated_delta, kernels, use):
    short, long = tiny.texts(2, 12, 12), tiny.texts(2, 40, 40)
    settings = gated_delta | {"data": None, "steps_per_eval": 1}
    valid = short if use == "validation" else None
    trainer = mlxtune.Trainer(settings, valid_data=valid, quiet=True)
    trainer.step(short)
    if use == "generate":
        trainer.generate(["abc", "defg"], max_tokens=2)
    elif use == "logprobs":
        trainer.logprobs(short)
    assert "gated_delta_step" in kernels
    expected, _ = plain_step(trainer.model.train(), *padded(trainer.tokenizer, long))
    trainer.model.eval()
    assert trainer.step(long).loss == pytest.approx(float(expected), rel=1e-4)


def test_a_plan_counts_dropout_in_whatever_mode_it_is_made():
    model = tiny.adapted(tiny.model(), dropout=0.5)
    shape, room = Shape(2, 256, 512), ProbeRoom(10**10, 10**10)
    needs = [
        MeasuredCosts(engine_for(model.train(mode))).step(Plan(False, 256), shape, room).bytes
        for mode in (True, False)
    ]
    assert needs[1] == pytest.approx(needs[0], rel=0.01)
    assert not any(module.training for module in model.modules())


def test_sampling_has_a_memory_limit_of_its_own(mac, config, tmp_path, monkeypatch):
    def noting(decoder):
        spare.append(mx.get_memory_limit() - mx.get_active_memory())
        return step(decoder)

    spare, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", noting)
    mac(dry=True)
    shallow = models.CONFIGS["Qwen3-4B"] | {"num_hidden_layers": 12}
    settings = {"model": models.save(tmp_path / "model", shallow), "data": None}
    trainer = mlxtune.Trainer(config | settings | {"grad_checkpoint": True}, quiet=True)
    before = mx.get_memory_limit()
    trainer.generate([[5 + number] * 1500 for number in range(32)], max_tokens=2)
    assert min(spare) > 0
    assert mx.get_memory_limit() == before


@pytest.mark.parametrize("is_self", [False, True])
def test_a_teacher_runs_within_the_memory_limit(mac, train, tmp_path, monkeypatch, is_self):
    def noting(*arguments):
        mx.reset_peak_memory()
        hidden = hidden_states(*arguments)
        spare.append(mx.get_memory_limit() - mx.get_peak_memory())
        return hidden

    spare, hidden_states = [], Engine.hidden_states
    monkeypatch.setattr(Engine, "hidden_states", noting)
    mac(dry=True)
    large = models.CONFIGS["Llama 3 70B"] | {"num_hidden_layers": 2, "vocab_size": tiny.VOCABULARY}
    teacher = models.save(tmp_path / "teacher", large)
    settings = {"teacher": teacher}
    if is_self:  # Its rows are hundreds of times as long as the student's.
        settings = {"model": teacher, "teacher": "self", "teacher_context": "x" * 30_000}
    train(objective="distill", max_seq_length=32768, iters=1, val_batches=0, **settings)
    assert min(spare) > 0


@pytest.mark.parametrize("length", [20, 1030])
def test_a_vision_model_decodes_rows_of_unlike_length(kernels, monkeypatch, length):
    from mlx_vlm.models.qwen3_5.language import _qwen3_5_ragged_decode_attention as attend

    q = mx.random.normal((2, 4, 1, 64)).astype(mx.float16)
    k, v = mx.random.normal((2, 2, 2, length, 64)).astype(mx.float16)
    found = attend(q, k, v, [0, 3], 0.1)
    expected = mx.fast.scaled_dot_product_attention(q[1:], k[1:, :, 3:], v[1:, :, 3:], scale=0.1)
    assert error(found[1:], expected) < 1e-2
    assert len(kernels) == (1 if length < 1024 else 2)


def test_a_vision_models_answers_do_not_depend_on_its_kernels(
    config, tmp_path, kernels, monkeypatch
):
    def answers():
        found = trainer.generate(["a", "b" * 9], max_tokens=3, temperature=0)
        return [sample.tokens.tolist() for sample in found]

    text = tiny_vision.config("qwen3_5")["text_config"] | SCANS | {"head_dim": 64}
    text["rope_parameters"]["partial_rotary_factor"] = 1 / 8
    monkeypatch.setitem(tiny_vision._CONFIGS["qwen3_5"], "text_config", text)
    model = tiny_vision.save(tmp_path / "model", "qwen3_5", dtype=mx.float16)
    trainer = mlxtune.Trainer(config | {"model": model, "vision": True}, quiet=True)
    found = answers()
    assert {"gated_delta_step", "qwen3_5_ragged_sdpa_1p_fp16_d64_v64"} <= kernels
    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    assert found == answers()


def test_mlx_vlms_rope_kernel_has_the_values_of_its_plain_path(kernels):
    from mlx_vlm.models.rope_utils import MRoPERotaryEmbedding

    rope = MRoPERotaryEmbedding(12, mrope_section=[2, 2, 2])
    q, positions = mx.random.normal((2, 2, 5, 16)), mx.random.randint(0, 9, (3, 2, 5))
    found = rope.apply_rotary(q, q, positions)
    rope.fused_apply = False
    assert error(found, rope.apply_rotary(q, q, positions)) < 1e-5
    assert kernels
