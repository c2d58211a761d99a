"""The public API. Programs rely on it, so entries are added here but never changed."""

import inspect
from operator import attrgetter

import mlx.core as mx
import pytest
import yaml

import mlxtune
from tests import tiny
from tests.oracle import assert_same_step, plain_step
from tests.runs import metrics

NAMES = {"Config", "Event", "InputError", "MlxtuneError", "Result", "train", "value_and_grad"}
NAMES |= {"MemoryWatch", "OutOfMemoryError"}
NAMES |= {"Example", "Objective", "Trainer"}
NAMES |= {"evaluate", "export", "init", "load"}
NAMES |= {"questions"}
SIGNATURES = {
    "MemoryWatch": "(memory_budget=None)",
    "train": "(config, callbacks=(), *, train_data=None, valid_data=None, quiet=False,"
    " model=None, tokenizer=None, objective=None, rewards=None, tools=None,"
    " environment_factory=None)",
    "Example": "(tokens, weights=None, **extras)",
    "Trainer": "(config, model=None, tokenizer=None, *, objective=None, rewards=None,"
    " tools=None, environment_factory=None,"
    " callbacks=(), train_data=None, valid_data=None, quiet=False)",
    "Trainer.fit": "(self)",
    "Trainer.step": "(self, rows, *, rewards=None)",
    "Trainer.logprobs": "(self, rows, *, adapter=True)",
    "Trainer.generate": "(self, prompts, *, max_tokens=256, temperature=1.0, top_p=1.0, top_k=0,"
    " seed=None, stop=None)",
    "Trainer.save": "(self, path=None)",
    "Trainer.log": "(self, **metrics)",
    "Trainer.stop": "(self)",
    "init": "(*, quiet=False, **settings)",
    "questions": "(*, output, per_fact=None, quiet=False, **settings)",
    "load": "(run, *, quiet=False, **settings)",
    "evaluate": "(*runs, data=None, metrics=None, tools=None, environment_factory=None,"
    " rows=200, max_tokens=256, quiet=False, **settings)",
    "export": "(run, *, format, output, model=None, dtype=None, quantize=False, q_bits=None,"
    " q_group_size=None, no_eval=False, base_gguf=None, trust_remote_code=False)",
    "value_and_grad": "(model, *, recompute=True, tile_tokens=None, loss=None)",
}


def test_names():
    assert set(mlxtune.__all__) == NAMES
    assert {name for name in dir(mlxtune) if not name.startswith("_")} == NAMES
    assert all(getattr(mlxtune, name) for name in NAMES)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(attrgetter(name)(mlxtune)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]


def test_a_path_a_mapping_and_a_config_give_the_same_result(config, tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump(config))
    sources = (path, str(path), config, mlxtune.Config(**config))
    results = [mlxtune.train(source, quiet=True) for source in sources]
    assert len({(result.iters, result.train_loss, result.valid_loss) for result in results}) == 1
    assert results[0].train_loss == metrics(results[0].adapter_path, "step")[-1]["loss"]


def test_a_call_puts_back_what_it_changed(config, capsys):
    previous = mx.set_cache_limit(12345)
    mlxtune.train(config, quiet=True)
    assert mx.set_cache_limit(previous) == 12345
    assert capsys.readouterr().out == ""


def test_errors_are_exceptions(config):
    with pytest.raises(mlxtune.InputError, match="iters"):
        mlxtune.train(config | {"iters": 0})
    with pytest.raises(mlxtune.InputError, match="no trainable"):
        mlxtune.value_and_grad(tiny.model())
    with pytest.raises(mlxtune.InputError, match="shape"):
        mlxtune.value_and_grad(tiny.adapted(tiny.model()))([1, 2, 3])


@pytest.mark.parametrize(
    "weights",
    [[9, 1, -1, 0], [0, 0.1, 0.2, -0.3], [0, -1, -1, -1], [0, 1, -2, 0], [0, 1, float("nan"), 1]],
)
def test_weights_that_have_no_mean_are_refused(weights):
    with pytest.raises(mlxtune.InputError, match=r"sum to|finite"):
        mlxtune.value_and_grad(tiny.adapted(tiny.model()))([[5, 6, 7, 8]], [weights])


def test_negative_weights_with_a_positive_sum_give_the_weighted_mean():
    model, batch = tiny.adapted(tiny.model()), ([[5, 6, 7, 8]], [[0, 2, -1, 0.5]])
    assert_same_step(mlxtune.value_and_grad(model)(*batch), plain_step(model, *batch))
