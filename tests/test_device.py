"""The choices made for a GPU, run on whatever device is here."""

import mlx.core as mx
import pytest

from mlxtune.device import backend
from mlxtune.device.profile import fixed_profile
from tests import tiny
from tests.runs import of_kind


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(backend, "on_cpu", lambda: False)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({}, {}),
        ({"bits": 4}, {}),
        ({"bits": 4, "dtype": mx.bfloat16}, {"offload": "all"}),
        ({"bits": 8, "family": "qwen3_moe"}, {"grad_checkpoint": True}),
    ],
)
def test_they_give_the_same_run(train, tmp_path, as_on_a_gpu, model, settings):
    settings = settings | {"model": tiny.save(tmp_path / "model", **model), "iters": 2}
    here = train(**settings)
    as_on_a_gpu()
    there = train(**settings)
    assert of_kind(there, "plan")[0].tile_tokens == 2048
    losses = [[step.loss for step in of_kind(run, "step")] for run in (here, there)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-2 if "dtype" in model else 1e-4)


def test_a_plan_needs_no_weights(cli, config_file, tmp_path, as_on_a_gpu):
    model = tiny.save(tmp_path / "model", bits=4)
    (tmp_path / "model" / "model.safetensors").unlink()
    as_on_a_gpu()
    code, said, _ = cli("plan", "-c", config_file(model=model))
    assert code == 0
    assert "Rows of up to 4,096 tokens would fit." in said


@pytest.mark.parametrize(("width", "tile"), [(1024, 2048), (2048, 1024), (4096, 512)])
@pytest.mark.parametrize("bits", [None, 4])
def test_a_wider_model_gets_a_shorter_tile(as_on_a_gpu, width, tile, bits):
    as_on_a_gpu()
    assert fixed_profile(tiny.model(bits=bits, hidden_size=width)).tile_tokens == tile
