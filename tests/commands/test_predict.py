"""`mlxtune predict`: its files, its notes, and continuing after a stop."""

import csv
import datetime
import decimal
import json
import shutil
from pathlib import Path

import mlx.core as mx
import pyarrow
import pytest
from pyarrow import parquet

import mlxtune
from mlxtune.prediction import predictor
from mlxtune.prediction.journal import open_journal
from mlxtune.session.session import Session
from tests import scripted, tiny
from tests.commands.conftest import chat


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def predict(taught, cli):
    def run(data, output, *flags, adapter=taught["adapter_path"]):
        return cli(
            "predict", adapter, "--data", data, "--output", output, "--max-tokens", 9, *flags
        )

    return run


@pytest.fixture
def saying(train, config, tmp_path):
    """Make a run that answers everything with these pieces of text."""

    def run(*pieces):
        model = scripted.save(tmp_path / "scripted", pieces)
        train(model=model, train_data=[chat("a", "b")], val_batches=0, iters=1, learning_rate=1e-9)
        return config["adapter_path"]

    return run


def cats(count):
    rows = [{"prompt": f"{n * 37 % 101} cat" + "s" * (n % 5), "id": n} for n in range(count)]
    return tiny.write_jsonl(Path("cats.jsonl"), rows)


def read_jsonl(name):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def read_csv(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_a_table_keeps_its_names_cells_and_empty_rows(predict):
    table = ',Prompt, note \n0,3 cat,=1+1\n,,\n2,4 cat,"a\n""b"", ü"\n\n'
    Path("in.csv").write_text(table, "utf-8-sig")
    code, out, said = predict("in.csv", "out.csv")
    assert (code, out) == (0, "Wrote 3 rows to out.csv.\n")
    assert read_csv("out.csv") == [
        ["", "Prompt", " note ", "prediction", "prediction_note"],
        ["0", "3 cat", "'=1+1", "meow", ""],
        ["", "", "", "", "The prompt is empty."],
        ["2", "4 cat", 'a\n"b", ü', "meow", ""],
    ]
    assert "no prediction for 1 row (in.csv:3)" in said
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]


def test_json_keeps_its_spelling_and_gets_types_in_parquet(predict):
    lines = [
        '{"prompt": "3 cat", "price": 19.90, "id": 1, "meta": {"a": null, "b": [1]}}',
        '{"prompt": "4 cat", "price": 2, "id": "x", "late": "\\ud800 ü"}',
    ]
    Path("in.jsonl").write_text("\n".join(lines), "utf-8")
    assert predict("in.jsonl", "out.jsonl")[0] == 0
    written = Path("out.jsonl").read_text("utf-8").splitlines()
    assert written == [line[:-1] + ', "prediction": "meow"}' for line in lines]
    code, _, said = predict("in.jsonl", "out.parquet")
    assert code == 0
    assert "no type for the values of id, late" in said
    assert parquet.read_table("out.parquet").to_pydict() == {
        "prompt": ["3 cat", "4 cat"],
        "price": [19.9, 2.0],
        "id": ["1", "x"],
        "meta": [{"a": None, "b": [1]}, None],
        "late": [None, "\\ud800 ü"],
        "prediction": ["meow", "meow"],
    }


def test_parquet_keeps_its_types(predict, monkeypatch):
    monkeypatch.setattr("mlxtune.prediction.writers._GROUP_ROWS", 1)
    table = pyarrow.table(
        {
            "prompt": ["3 cat", "4 cat"],
            "day": [datetime.date(2020, 1, 2), None],
            "small": pyarrow.array([1, 2], pyarrow.int8()),
            "price": [decimal.Decimal("1.50"), decimal.Decimal("2.00")],
            "blob": [b"\xff", b""],
        }
    )
    parquet.write_table(table, "in.parquet")
    assert predict("in.parquet", "out.parquet")[0] == predict("in.parquet", "out.csv")[0] == 0
    assert parquet.read_table("out.parquet") == table.append_column("prediction", [["meow"] * 2])
    assert read_csv("out.csv")[1] == ["3 cat", "2020-01-02", "1", "1.50", "/w==", "meow"]


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(predict, saying):
    cells = ["-5", -5, "+1.5e3", "-1,200.50", "@home", " -2+3", "+A1", "a=b"]
    tiny.write_jsonl(Path("in.jsonl"), [{"prompt": "a", "=x": cell} for cell in cells])
    _, _, said = predict("in.jsonl", "out.csv", adapter=saying("=SUM", "(A1)"))
    _, own, predictions = zip(*read_csv("out.csv"), strict=True)
    assert own == ("'=x", "-5", "-5", "+1.5e3", "-1,200.50", "'@home", "' -2+3", "'+A1", "a=b")
    assert set(predictions[1:]) == {"'=SUM(A1)"}
    assert "apostrophe is put before 12 cells" in said


def test_reasoning_and_calls_get_columns_and_a_cut_thought_is_no_answer(predict, saying):
    call = {"name": "f", "arguments": {"x": 1}}
    run = saying("<think>", "Hm.", "</think>", "So.", f"<tool_call>{json.dumps(call)}</tool_call>")
    Path("in.txt").write_text("hello\n")
    assert predict("in.txt", "out.jsonl", adapter=run)[::2] == (0, "")
    row = {"prompt": "hello", "prediction_reasoning": "Hm."}
    assert read_jsonl("out.jsonl") == [row | {"prediction": "So.", "prediction_tool_calls": [call]}]
    predict("in.txt", "cut.jsonl", "--max-tokens", 2, adapter=run)
    note = "The thought was cut off at max_tokens, which is 2."
    assert read_jsonl("cut.jsonl") == [row | {"prediction": None, "prediction_note": note}]


def test_bad_rows_get_notes_and_an_earlier_prediction_stays(predict):
    prompts = ["3 cat", "x" * 5000, None, [{"role": "cat"}], {"a": 1}]
    tiny.write_jsonl(Path("in.jsonl"), [{"prompt": p, "prediction": "old"} for p in prompts])
    code, _, said = predict("in.jsonl", "out.jsonl", "--max-tokens", 2)
    rows = read_jsonl("out.jsonl")
    assert code == 0
    assert [row["prediction"] for row in rows] == ["old"] * 5
    assert [row["prediction_2"] for row in rows] == ["me", None, None, None, None]
    assert all(row["prediction_2_note"] for row in rows)
    assert "limit of 4,096" in rows[1]["prediction_2_note"]
    assert "no prediction for 4 rows (in.jsonl:2, 3, 4, 5)" in said
    assert "an incomplete prediction for 1 row" in said
    assert "the answers go to prediction_2" in said


@pytest.mark.parametrize(
    ("name", "content", "output", "complaint"),
    [
        ("in.csv", "prompt\na\n", "in.csv", "overwrites no file"),
        ("in.csv", "prompt\na\n", "out.xlsx", "should end in one of .csv"),
        ("in.csv", "prompt\n", "out.csv", "has no rows"),
        ("in.csv", "id;ask\n1;a\n", "out.csv", "no column prompt, only id, ask"),
        ("in.csv", "prompt,a,a\n1,2,3\n", "out.csv", "two columns are named a"),
        ("in.jsonl", '{"prompt": "a"}\n{"prompt', "out.csv", "in.jsonl:2: not valid JSON"),
        ("in.jsonl", '{"prompt": "a"}\n7\n', "out.csv", "in.jsonl:2: a row should be an object"),
    ],
)
def test_mistakes_show_before_the_model_loads(
    predict, monkeypatch, name, content, output, complaint
):
    monkeypatch.delattr("mlxtune.session.inference.load_session")
    Path(name).write_text(content)
    code, _, said = predict(name, output)
    assert code == 2
    assert complaint in said
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: content}


@pytest.fixture
def batches(monkeypatch):
    """The prompts of each batch. Before the batch with a number in `hooks`, that function runs."""

    class Batches(list):
        def __init__(self):
            self.hooks = {}

    seen = Batches()
    sample = Session.sample

    def noting(session, prompts, *rest):
        if hook := seen.hooks.pop(len(seen), None):
            hook()
        seen.append(prompts)
        return sample(session, prompts, *rest)

    monkeypatch.setattr(predictor, "WINDOW_ROWS", 8)
    monkeypatch.setattr(predictor, "BATCH_ROWS", 3)
    monkeypatch.setattr(Session, "sample", noting)
    return seen


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(("torn_bytes", "batches_kept"), [(0, 4), (1, 3), (20, 3)])
def test_it_continues_after_a_stop_or_a_torn_write(predict, batches, torn_bytes, batches_kept):
    data = cats(20)
    predict(data, "whole.parquet")
    uninterrupted = batches.copy()
    batches.clear()
    batches.hooks[4] = interrupt
    code, _, said = predict(data, "out.parquet")
    assert code == 130
    assert "11 of 20 rows are saved in out.parquet.progress" in said
    assert not Path("out.parquet").exists()
    journal = Path("out.parquet.progress")
    journal.write_bytes(journal.read_bytes()[: -torn_bytes or None])
    batches.clear()
    assert predict(data, "out.parquet", "--memory-budget", "8GB")[0] == 0
    assert batches == uninterrupted[batches_kept:]
    assert parquet.read_table("out.parquet") == parquet.read_table("whole.parquet")
    assert not journal.exists()


def test_it_does_not_continue_from_other_data_settings_or_weights(predict, batches, taught):
    data = cats(8)
    batches.hooks[1] = interrupt
    predict(data, "out.csv")
    saved = Path("out.csv.progress").read_bytes()
    other = shutil.copytree(taught["adapter_path"], "other")
    weights = mx.load(f"{taught['adapter_path']}/adapters.safetensors")
    mx.save_safetensors("other/adapters.safetensors", {k: 2 * v for k, v in weights.items()})
    assert "the adapter changed" in predict(data, "out.csv", adapter=other)[2]
    assert "--max-tokens changed" in predict(data, "out.csv", "--max-tokens", 3)[2]
    assert "the prompt format changed" in predict(data, "out.csv", "--system-prompt", "Be.")[2]
    assert "the data changed" in predict(cats(9), "out.csv")[2]
    assert Path("out.csv.progress").read_bytes() == saved
    assert predict(cats(8), "out.csv")[0] == 0


def test_files_that_change_meanwhile_are_noticed_and_kept(predict, batches):
    data = cats(8)
    batches.hooks[1] = lambda: cats(9)
    assert "changed while it was being read" in predict(data, "out.csv")[2]
    batches.hooks[3] = lambda: Path("out.csv").write_text("mine")
    assert "overwrites no file" in predict(cats(8), "out.csv")[2]
    assert Path("out.csv").read_text() == "mine"
    Path("out.csv").unlink()
    batches.clear()
    assert predict(data, "out.csv")[0] == 0
    assert (len(read_csv("out.csv")), batches) == (9, [])


def test_only_its_own_journal_is_used_and_by_one_process(predict):
    Path("a.csv.progress").write_text("mine")
    assert "that is another file" in predict(cats(1), "a.csv")[2]
    assert Path("a.csv.progress").read_text() == "mine"
    Path("b.csv.progress").write_text('{"mlxtune_pro')
    assert predict(cats(1), "b.csv")[0] == 0
    with open_journal(Path("c.csv"), {}):
        assert "Another process" in predict(cats(1), "c.csv")[2]


def test_python_returns_the_rows_that_the_command_writes(predict, taught):
    rows = [*read_jsonl(cats(5)), {"prompt": " "}]
    predict(tiny.write_jsonl(Path("in.jsonl"), rows), "out.jsonl")
    tuned = mlxtune.load(taught["adapter_path"], quiet=True)
    assert tuned.predict(rows, max_tokens=9) == read_jsonl("out.jsonl")
    assert rows[-1] == {"prompt": " "}
