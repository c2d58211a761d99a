"""Rows from Python in the forms that people have them, and the values of typed columns."""

import datetime
import decimal
import itertools

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import mlxtune
from tests import tiny

ROWS = tiny.texts(3)
COLUMNS = {"text": [row["text"] for row in ROWS]}
FORMS = {
    "DataFrame": lambda: pd.DataFrame(COLUMNS | {"messages": np.nan}, index=[7, 3, 5]),
    "Series": lambda: pd.Series(ROWS, index=[7, 3, 5]),
    "columns": lambda: COLUMNS,
    "Table": lambda: pa.table(COLUMNS),
    "generator": lambda: (row for row in ROWS),
    "Dataset": lambda: datasets.Dataset.from_list(ROWS).with_format("pandas"),
    "IterableDataset": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
}


@pytest.fixture
def alone(one_block, tmp_path):
    return {"model": one_block, "adapter_path": str(tmp_path / "run"), "iters": 1, "batch_size": 2}


def test_every_form_trains_as_the_list_does(alone):
    def losses(make):
        trainer = mlxtune.Trainer(alone, train_data=make(), valid_data=make(), quiet=True)
        result = trainer.fit()
        scores = [float(each.sum()) for each in trainer.logprobs(make())]
        return result.train_loss, result.valid_loss, scores, trainer.step(make()).loss

    expected = losses(lambda: ROWS)
    assert {name: losses(make) for name, make in FORMS.items()} == dict.fromkeys(FORMS, expected)


def test_an_endless_generator_needs_streaming(alone):
    with pytest.raises(mlxtune.InputError, match=r"train_data .* streaming: true"):
        mlxtune.train(alone, train_data=itertools.cycle(ROWS), quiet=True)
    data = {"train_data": itertools.cycle(ROWS), "valid_data": itertools.cycle(ROWS)}
    settings = {"streaming": True, "shuffle_buffer": 4, "val_batches": 1}
    assert mlxtune.train(alone | settings, quiet=True, **data).valid_loss


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("train.jsonl", "Name a file in the config"),
        ({"prompt": ["a", "b"], "completion": ["c"]}, "differ in length: prompt has 2, completion"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), r"train_data\['train'\]"),
        (iter([]), "can be read only once"),
        ({"messages": [{"role": "user", "content": "a"}] * 2}, "even if it has one entry"),
        (3, "should be a list"),
    ],
)
def test_what_is_no_set_of_rows_is_refused(alone, rows, message):
    with pytest.raises(mlxtune.InputError, match=message):
        mlxtune.train(alone, train_data=rows, quiet=True)


TYPED = {
    "0.1": pa.array([0.1], pa.float32()),
    "0.3": pa.array(np.array([0.3], np.float16)),
    "1234567.125": pa.array([1234567.125], pa.float64()),
    "19.90": pa.array([decimal.Decimal("19.90")]),
    "0.00000010": pa.array([decimal.Decimal("0.00000010")]),
    "2026-01-31": pa.array([datetime.date(2026, 1, 31)]),
    "2026-01-31 09:30:00": pa.array([datetime.datetime(2026, 1, 31, 9, 30)], pa.timestamp("ns")),
    "09:30:00": pa.array([datetime.time(9, 30)]),
}


def test_typed_values_are_read_as_they_would_be_written(alone, tmp_path, cli):
    trainer = mlxtune.Trainer(alone, quiet=True)
    for text, column in TYPED.items():
        answer = pa.StructArray.from_arrays([["assistant"], column], ["role", "content"])
        nested = pa.ListArray.from_arrays([0, 1], answer)
        [expected] = trainer.logprobs([{"prompt": "Say", "completion": text}])
        for completion in (column, nested):
            table = pa.table({"prompt": ["Say"], "completion": completion})
            file = tmp_path / "rows.parquet"
            parquet.write_table(table, file)
            assert f"{text}<" in cli("data", "--model", alone["model"], "--data", file)[1]
        table = pa.table({"prompt": ["Say"], "completion": column})
        frames = table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype)
        for rows in (table, *frames, datasets.Dataset(table)):
            assert trainer.logprobs(rows)[0].tolist() == expected.tolist(), (text, type(rows))
