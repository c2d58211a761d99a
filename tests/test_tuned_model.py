"""`mlxtune.load`, and the prompts that its rows get."""

import gc

import datasets
import mlx.core as mx
import mlx_lm
import pandas
import pytest

import mlxtune
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.row_prompts import RowPrompts
from mlxtune.model.files import ModelFiles
from mlxtune.objectives import objective_of
from mlxtune.prediction import predictor
from tests import tiny

TOOLS = [{"name": "f", "parameters": {"type": "object", "properties": {}}}]


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("loaded") / "run"
    settings = {"model": model_folder, "adapter_path": str(folder), "iters": 2, "val_batches": 0}
    rows = [{"prompt": "a", "completion": "b"}]
    mlxtune.train(settings | {"learning_rate": 1e-2}, train_data=rows, quiet=True)
    return folder


def test_each_row_gets_mlx_lms_answer_in_its_own_place(run, model_folder, monkeypatch):
    monkeypatch.setattr(predictor, "WINDOW_ROWS", 7)
    monkeypatch.setattr(predictor, "BATCH_ROWS", 3)
    texts = [row["text"] for row in tiny.texts(12)]
    model, tokenizer = mlx_lm.load(model_folder, adapter_path=str(run))
    expected = []
    for text in texts:
        prompt = tokenizer.apply_chat_template(turns(text), add_generation_prompt=True)
        steps = mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=4)
        expected.append(tokenizer.decode([step.token for step in steps], skip_special_tokens=True))
    assert len(set(expected)) > 3
    tuned = mlxtune.load(run, quiet=True)
    columns = {"prompt": texts}
    for rows in (texts, pandas.DataFrame(columns), datasets.Dataset.from_dict(columns)):
        found = tuned.predict(rows, max_tokens=4)
        assert [row["prompt"] for row in found] == texts
        assert [row["prediction"] for row in found] == expected
    samples = tuned.generate([turns(text) for text in texts], max_tokens=4, temperature=0)
    assert [sample.plain_text for sample in samples] == expected
    assert (
        tuned.generate(["a"], max_tokens=8)[0].text != tuned.generate(["a"], max_tokens=8)[0].text
    )
    assert tuned.predict([]) == []


@pytest.mark.parametrize(
    ("settings", "question", "answer"),
    [
        ({"system_prompt": "Be."}, {"prompt": "q"}, {"completion": "a"}),
        ({}, {"Prompt": "q", "system": "s", "tools": TOOLS}, {"completion": "a"}),
        ({"chat_template": "none"}, {"prompt": "q:"}, {"completion": " a"}),
        ({"prompt_feature": "text", "completion_feature": "label"}, {"text": "q"}, {"label": 0}),
        ({"prompt_feature": ["b", "a"]}, {"a": "q", "b": 7, "c": "unread"}, {"completion": "a"}),
        ({}, {"instruction": "q", "input": "i"}, {"output": "a"}),
        ({}, {"instruction": "q", "input": "i", "prompt": "unread"}, {"output": "a"}),
        ({}, {"instruction": "q", "context": "c"}, {"response": "a"}),
        ({"train_on": "last"}, {"messages": turns(*"qaq")}, {"messages": turns(*"qaqb")}),
        ({}, {"prompt": "unread", "messages": turns("q")}, {"messages": turns(*"qa")}),
        ({"objective": "dpo"}, {"prompt": "q"}, {"chosen": "a", "rejected": "b"}),
        ({"objective": "dpo"}, {"chosen": turns(*"qa"), "rejected": turns(*"qb")}, {}),
        ({"objective": "kto"}, {"prompt": "q"}, {"completion": "a", "label": False}),
    ],
)
def test_a_row_gets_its_prompt_of_training_with_or_without_its_answer(
    one_block, settings, question, answer
):
    config = mlxtune.Config(model=one_block, **settings)
    encoder = Encoder(config, ModelFiles.of(config), objective_of(config))
    trained = encoder(question | answer, config.features)
    expected = trained.tokens[: trained.trained.argmax()].tolist()
    prompts = RowPrompts(encoder, config)
    for row in (question, question | answer, question | {"train": False}):
        assert prompts.read(row, "row").tokens == expected


def test_a_classifier_adds_a_label_and_its_probability(run):
    [row] = mlxtune.load(run, quiet=True, classes=["yes", "no"]).predict([{"prompt": "a", "id": 1}])
    assert list(row) == ["prompt", "id", "prediction", "probability"]
    assert row["prediction"] in ("yes", "no")
    assert 0.5 <= row["probability"] <= 1


def test_a_row_too_long_for_the_budget_costs_no_other_its_answer(run, monkeypatch):
    tuned = mlxtune.load(run, quiet=True)
    rows = ["a", "b" * 3000, "c"]
    expected = tuned.predict(rows[::2], max_tokens=2)
    guard = tuned.session.guard
    monkeypatch.setattr("mlxtune.plan.guard.reading_bytes", lambda *_: 0)
    monkeypatch.setattr(guard, "_room", lambda _: guard.cache_layout.line_bytes(1000))
    first, long, last = tuned.predict(rows, max_tokens=2)
    assert [first, last] == expected
    assert long["prediction"] is None
    assert "memory_budget" in long["prediction_note"]
    monkeypatch.setattr(guard, "_room", lambda _: 0)
    with pytest.raises(mlxtune.OutOfMemoryError):
        tuned.predict(rows)


def test_limits_are_the_programs_own_between_calls_and_the_model_can_be_dropped(run):
    def limits():
        cache = mx.set_cache_limit(0)
        mx.set_cache_limit(cache)
        return cache, mx.get_memory_limit()

    gc.collect()
    before, live = limits(), mx.get_active_memory()
    tuned = mlxtune.load(run, quiet=True)
    assert limits() == before
    tuned.predict(["a"], max_tokens=2)
    tuned.generate(["a"], max_tokens=2)
    assert limits() == before
    del tuned
    gc.collect()
    assert mx.get_active_memory() - live < 1000


def test_ten_times_the_rows_have_the_same_peak(run, monkeypatch):
    monkeypatch.setattr(predictor, "BATCH_ROWS", 4)
    tuned = mlxtune.load(run, quiet=True)
    peaks = []
    for count in (4, 40):
        tuned.predict([f"row {n:02}" for n in range(count)], max_tokens=2)
        peaks.append(mx.get_peak_memory())
    assert peaks[1] <= 1.05 * peaks[0]
