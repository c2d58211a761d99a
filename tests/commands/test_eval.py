"""`mlxtune eval`, against mlx-lm's own losses and answers."""

import json
import math
import re
import shutil
from itertools import combinations_with_replacement
from pathlib import Path

import datasets
import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from mlxtune.evaluation.uncertainty import Column, difference
from tests import tiny
from tests.commands.conftest import animal_chats, chat
from tests.runs import metrics


@pytest.fixture
def evaluated(cli):
    def run(*arguments):
        code, out, said = cli("eval", "--json", "--max-tokens", 8, *arguments)
        assert code == 0, said
        return json.loads(out), said

    return run


def by_mlx_lm(folder, adapter_path, records):
    """Each row's losses, and its greedy answer."""
    model, tokenizer = mlx_lm.load(folder, adapter_path=adapter_path)
    tokenizer.add_eos_token("<|im_end|>")
    for record in records:
        prompt = tokenizer.apply_chat_template(record["messages"][:1], add_generation_prompt=True)
        tokens = mx.array(tokenizer.apply_chat_template(record["messages"])[:-1])
        losses = nn.losses.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])
        answer = [step.token for step in mlx_lm.stream_generate(model, tokenizer, prompt, 8)]
        if answer[-1] in tokenizer.eos_token_ids:
            answer.pop()
        yield np.array(losses[len(prompt) - 1 :]), tokenizer.decode(answer)


def test_losses_answers_and_worst_rows_are_those_of_mlx_lm(taught, evaluated):
    run = taught["adapter_path"]
    found, said = evaluated(run)
    assert "training rows" not in said
    assert (found["rows"], found["data"]) == (12, f"the rows held out of {taught['data']}")
    origins = [row["row"] for row in found["answers"]]
    records = [animal_chats(60)[int(origin.rpartition(":")[2]) - 1] for origin in origins]
    expected = [record["messages"][1]["content"] for record in records]
    assert [row["expected"] for row in found["answers"]] == expected
    for number, adapter in enumerate([None, run]):
        losses, answers = zip(*by_mlx_lm(taught["model"], adapter, records), strict=True)
        result = found["results"][number]
        assert result["loss"] == pytest.approx(np.concatenate(losses).mean(), rel=1e-3)
        assert tuple(row["answers"][number] for row in found["answers"]) == answers
        assert result["metrics"] == {"exact": np.mean(np.array(answers) == expected)}
        assert result["worst"][0]["row"] == origins[np.argmax([x.mean() for x in losses])]
    assert result["loss"] == pytest.approx(metrics(run, "validation")[-1]["loss"], rel=1e-3)
    gain = result["against_base"]["exact"]
    assert gain["mean"] > 0.6 > gain["margin"] > 0


@pytest.mark.parametrize("form", ["one line", "csv", "parquet", "hub"])
def test_answers_belong_to_their_rows_in_any_file(
    train, config, evaluated, tmp_path, monkeypatch, form
):
    records = [{"prompt": f"ask {n}", "completion": f"say {n}"} for n in range(8)]
    table = pyarrow.Table.from_pylist(records)
    data = tmp_path / f"rows.{form.replace('one line', 'json')}"
    if form == "hub":
        data, sets = "someone/rows", {"train": datasets.Dataset(table)}
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: sets)
    elif form == "one line":
        data.write_text(json.dumps(records))
    else:
        {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}[form](table, data)
    train(data=str(data), valid_fraction=0.5, iters=1)
    answers = evaluated(config["adapter_path"], "--max-tokens", 1)[0]["answers"]
    assert len({row["prompt"] for row in answers}) == 4
    assert all(row["expected"] == row["prompt"].replace("ask", "say") for row in answers)


def test_several_saves_stand_side_by_side(taught, cli, evaluated):
    run = Path(taught["adapter_path"])
    saves = run / "0000005_adapters.safetensors", run / "best"
    base, early, best = evaluated(*saves, "--rows", 5)[0]["results"]
    assert base["loss"] > early["loss"] > best["loss"]
    assert best["against_first"]["loss"]["mean"] == pytest.approx(best["loss"] - early["loss"])
    out = cli("eval", *saves, "--rows", 5, "--max-tokens", 8)[1]
    assert "Scored 5 of 12 rows" in out
    assert f"{best['loss']:.3f}" in out
    assert len(re.findall(r"\d ± [\d.]+ +[-+][\d.]+ \([-+][\d.]+ to [-+][\d.]+\)", out)) == 3


def test_a_test_set_comes_before_a_validation_set(train, config, evaluated, tmp_path):
    data = shutil.copytree(config["data"], tmp_path / "data")
    tested = train(data=str(data), train=True, test=True)[-1]
    found = evaluated(config["adapter_path"])[0]
    assert found["results"][1]["loss"] == pytest.approx(tested.loss, rel=1e-4)
    assert found["results"][1]["metrics"] == {}
    (data / "test.jsonl").unlink()
    assert evaluated(config["adapter_path"])[0]["data"] == str(data / "valid.jsonl")


def test_rows_that_any_run_trained_on_are_named(taught, train, config, evaluated):
    train(data=taught["data"], train_on="assistant", iters=1)
    said = evaluated(taught["adapter_path"], config["adapter_path"])[1]
    assert f"12 of the 12 test rows are also training rows of {config['adapter_path']}" in said
    assert "60 of the 60 test rows are also" in evaluated(config["adapter_path"])[1]


def test_a_preference_run_is_scored_against_its_reference(train, config, evaluated, tmp_path):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(12))
    train(objective="dpo", data=data, valid_fraction=0.25)
    base, tuned = evaluated(config["adapter_path"])[0]["results"]
    last = metrics(config["adapter_path"], "validation")[-1]
    assert base["loss"] == pytest.approx(math.log(2))
    assert tuned["loss"] == pytest.approx(last["loss"], rel=1e-4)
    assert tuned["metrics"] == pytest.approx(last["metrics"], abs=1e-4)


OWN_METRICS = """
def says(completions, prompts, n, **_):
    print("noise")
    assert all(p[-1]["content"].startswith(f"{k} ") for p, k in zip(prompts, n))
    return [None if k % 3 else c[0]["content"] == "meow" for c, k in zip(completions, n)]
async def length(completion_ids):
    return [len(ids) for ids in completion_ids]
def plain(prompts, completions, completion, **_):
    return [p.endswith("cat") and c == e for p, c, e in zip(prompts, completions, completion)]
def raises(completions, n, **_):
    return [1 / (k - 61) for k in n]
def short(completions, **_):
    return [1]
def words(completions, **_):
    return ["good"] * len(completions)
"""


def test_a_metric_of_ones_own_is_called_as_trl_would(taught, evaluated, cli, tmp_path):
    file = tmp_path / "own.py"
    file.write_text(OWN_METRICS)
    chats = tiny.write_jsonl(tmp_path / "a.jsonl", animal_chats(63)[60:])
    run = taught["adapter_path"]
    found, said = evaluated(run, "--data", chats, "--metric", f"{file}:says", f"{file}:length")
    assert found["results"][1]["metrics"] == {"says": 1, "length": 5}
    assert "says does not apply to 2 of the 3 rows" in said
    plain = tiny.write_jsonl(tmp_path / "b.jsonl", [{"prompt": "63 cat", "completion": "meow"}])
    found = evaluated(run, "--data", plain, "--metric", f"{file}:plain")[0]
    assert [result["metrics"]["plain"] for result in found["results"]] == [0, 1]
    for name, words in {
        f"{file}:raises": f"failed on {chats}:2: ZeroDivisionError: division by zero (line 11)",
        f"{file}:short": "a number or None for each",
        f"{file}:words": "returned 'good' for",
        f"{file}:absent": "has no function absent",
        f"{tmp_path}/none.py:f": "There is no file",
        "exakt": "Did you mean exact?",
    }.items():
        code, out, said = cli("eval", run, "--data", chats, "--max-tokens", 2, "--metric", name)
        assert code == 2, said
        assert out == ""
        assert words in said


def test_mistakes_are_explained(taught, train, config, cli, tmp_path):
    train(train_data=[chat("a", "b")], val_batches=0, iters=1)
    stored = Path(config["adapter_path"], "adapter_config.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"data": None}))
    for arguments, words in [
        ([tmp_path / "nowhere"], "Name a run's folder"),
        ([config["adapter_path"]], "does not name its data"),
        ([taught["adapter_path"], "--rows", 0], "--rows is 0"),
        ([taught["adapter_path"], "--max-tokens", 0], "max_tokens is 0"),
        ([taught["adapter_path"], "--metric", "number"], "Choose another --metric"),
    ]:
        code, _, said = cli("eval", *arguments)
        assert code == 2, said
        assert words in said


@pytest.mark.parametrize("rows", [4, 30])
@pytest.mark.parametrize("kind", ["loss", "binary"])
def test_an_interval_covers_the_truth_95_times_in_100(rows, kind):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1500):
        if kind == "loss":
            counts = rng.integers(5, 50, rows).astype(float)
            before = rng.normal(3, 1, rows)
            pair = counts * (before + rng.normal(0.2, 0.3, rows)), counts * before
        else:
            counts, luck = np.ones(rows), rng.random(rows)
            pair = (
                (luck < 0.6) * counts,
                (np.where(luck < 0.5, luck, rng.random(rows)) < 0.5) * counts,
            )
        found = difference(*(Column(values, counts) for values in pair))
        if kind == "loss":
            covered.append(abs(found["mean"] - 0.2) <= found["margin"])
        else:
            covered.append(found["low"] <= -0.15 <= found["high"])
    assert np.mean(covered) > 0.92
    if rows == 30:  # With very few rows, an interval may be wider than it has to be.
        assert np.mean(covered) < 0.98


@pytest.mark.parametrize("rows", [2, 3, 6])
def test_the_interval_of_an_accuracy_is_possible_and_leaves_a_doubt(rows):
    for changes in combinations_with_replacement([(1, 0), (0, 1), (1, 1), (1, None)], rows):
        after, before = (Column.of(list(side)) for side in zip(*changes, strict=True))
        if before.counts.any():
            found = difference(after, before)
            assert -1 <= found["low"] <= found["mean"] <= found["high"] <= 1
            assert found["low"] < found["high"]
            assert (abs(found["mean"]) > found["margin"]) == (found["low"] * found["high"] > 0)
