"""The same exchange gives the same tokens, in every form and however it was saved."""

import csv
import io
import json
import sys

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from mlxtune.data.read import json_rows
from mlxtune.data.read.text import MAX_ROW_CHARACTERS
from tests import tiny
from tests.runs import of_kind

PAIRS = [('Say "é", twice;\nplease', " é, é"), ("6 x 7?", "42")]
FORMS = {
    "prompt": lambda q, a: {"prompt": q, "completion": a, "id": 1},
    "messages": lambda q, a: {
        "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]
    },
    "parts": lambda q, a: {
        "messages": [
            {"role": "User", "content": [{"type": "text", "text": q}]},
            {"role": "assistant", "content": [{"type": "text", "text": a}]},
        ]
    },
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
}
RECORDS = [FORMS["prompt"](*pair) for pair in PAIRS]


def as_csv(records, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], lineterminator="\n", **dialect)
    writer.writeheader()
    for record in records:
        writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in record.items()})
    return text.getvalue()


def as_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


TEXTS = {"jsonl": as_jsonl, "json": lambda records: json.dumps(records, indent=2), "csv": as_csv}


@pytest.fixture
def assert_is_the_exchange(rows, tokenizer):
    def check(path, **settings):
        found = rows(path, train_on="assistant", **settings)
        chats = [FORMS["messages"](*pair)["messages"] for pair in PAIRS]
        expected = tokenizer.apply_chat_template(chats, return_dict=False)
        assert [row["tokens"] for row in found] == expected
        assert [sum(row["trained"]) for row in found] == [len(a.encode()) + 1 for _, a in PAIRS]

    return check


@pytest.mark.parametrize("suffix", [*TEXTS, "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_format(form, suffix, tmp_path, assert_is_the_exchange):
    records, path = [FORMS[form](*pair) for pair in PAIRS], tmp_path / f"train.{suffix}"
    if suffix == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text(TEXTS[suffix](records), "utf-8")
    assert_is_the_exchange(tmp_path)


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(suffix, encoding, tmp_path, assert_is_the_exchange):
    text = "\n" + TEXTS[suffix](RECORDS) + "\n \n"
    (tmp_path / f"rows.{suffix}").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_is_the_exchange(tmp_path / f"rows.{suffix}")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "sep=;\n" + as_csv(RECORDS, delimiter=";")),
        ("a.csv", "My data,,\n,,\n" + as_csv(RECORDS) + ",,\n"),
        ("a.csv", as_csv(RECORDS, quoting=csv.QUOTE_ALL).replace("prompt", " Prompt ")),
        ("a.csv", as_csv(RECORDS[:1]) + as_csv(RECORDS[1:])),
        ("a.tsv", as_csv(RECORDS, delimiter="\t")),
        ("a.json", as_jsonl(RECORDS)),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.jsonl", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("a.jsonl", as_jsonl(RECORDS).replace('"42"', "42")),
    ],
)
def test_as_people_write_it(name, text, tmp_path, assert_is_the_exchange):
    (tmp_path / name).write_text(text, "utf-8")
    assert_is_the_exchange(tmp_path / name)


def test_columns_named_in_the_config(tmp_path, assert_is_the_exchange):
    (tmp_path / "a.csv").write_text(as_csv([{"q": q, "a": a} for q, a in PAIRS]), "utf-8")
    assert_is_the_exchange(tmp_path / "a.csv", prompt_feature="q", completion_feature="a")


def test_shards_as_the_hub_lays_them_out(tmp_path, assert_is_the_exchange):
    for number, record in enumerate(RECORDS):
        tiny.write_jsonl(tmp_path / "set/data" / f"train-0000{number}-of-00002.jsonl", [record])
    assert_is_the_exchange(tmp_path / "set")


def test_plain_text_is_a_row_for_each_line(rows, tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffone \r\n\r\n two\r\n".encode())
    same = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}, {"text": " two"}])
    assert rows(tmp_path / "a.txt") == rows(same)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", 'text\none\n"input, output"\n'), ("a.tsv", "text\none\ninput, output\n")],
)
def test_a_text_is_not_taken_for_a_header_or_for_two_cells(rows, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    same = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}, {"text": "input, output"}])
    assert rows(tmp_path / name) == rows(same)


VALUES = st.recursive(
    st.text() | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(values=st.lists(VALUES, max_size=5), chunk=st.integers(1, 40), indent=st.integers(0, 2))
def test_json_is_read_whole_wherever_a_chunk_ends(values, chunk, indent):
    records = [{"v": value} for value in values]
    text = json.dumps(records, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK_CHARACTERS", chunk)
        found = list(json_rows.read_json(io.BytesIO(text.encode()), "a"))
    assert [record for _, record in found] == records
    assert all(text.split("\n")[line - 1].strip() == "{" for line, _ in found)


GOOD = b'{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b"{'text': 'a'}\n" + GOOD, "a.jsonl:2: not valid JSON"),
        ("a.jsonl", GOOD + b'{"text": "a"\n' + GOOD * 3, "a.jsonl:2: not valid JSON on line 3"),
        ("a.jsonl", GOOD + b'{"text": "caf\xe9"}\n', "a.jsonl:2: this is not UTF-8"),
        ("a.jsonl", GOOD + b'{"text": "a", "text": "b"}', "a.jsonl:2: the key text appears twice"),
        ("a.jsonl", b'{"Texts": "a"}', "Did you mean text for Texts"),
        ("a.jsonl", b'{"messages": [{"role": "asistant", "content": "a"}]}', "mean assistant"),
        ("a.jsonl", b"", "no row with a token to learn"),
        ("a.json", b'[\n{"text": "a"},\n{"txt": 1}\n]', "a.json:3: the row has the fields txt"),
        ("a.json", b'[\n{"text": "a"},\n', "no closing ]"),
        ("a.json", b'{"data": [{"text": "a"}]}', "save that list alone"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd, e,f\n', "a.csv:4: the row has 3 cells"),
        ("a.csv", b'prompt,completion\n"a,b\nc,d\n', "a.csv:2: a quote is out of place"),
        ("a.csv", b"question,answer\na,b\n", "prompt_feature"),
        ("a.csv", b"text\nfine\ncaf\xe9\n", "a.csv:3: this is not UTF-8"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.xlsx", b"PK", "Convert it"),
    ],
)
def test_a_broken_file_is_named_with_its_line(refusal, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in refusal(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.csv", b"text\n"), ("a.txt", b"")]
)
def test_a_row_past_the_limit_is_refused_without_reading_it_all(refusal, tmp_path, name, start):
    with (tmp_path / name).open("wb") as file:
        file.write(start + b"a" * 3 * MAX_ROW_CHARACTERS)
        file.truncate(10**11)  # Sparse, and far more than memory.
    assert "4,000,000 characters" in refusal(tmp_path / name)


@pytest.mark.parametrize("depth", [60, 100_000])
def test_nesting_past_the_limit_is_refused(refusal, tmp_path, depth):
    nest = "[" * depth + "]" * depth
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "a", "completion": "b", "tools": {nest}}}')
    assert "nested 50 deep" in refusal(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("my/datta", "Did you mean my/data?"),
        ("mi/data/x", "Check the path"),
        ("data2", "Check the"),
    ],
)
def test_a_mistyped_folder_is_not_taken_for_the_hub(refusal, tmp_path, monkeypatch, name, hint):
    (tmp_path / "my/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert f"there is no folder or file {name}. {hint}" in refusal(name)


def test_a_name_on_the_hub_needs_the_extra(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install datasets" in refusal("owner/set")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_name_on_the_hub(train, data_folder, monkeypatch, streaming):
    import datasets

    def serve(name, **options):
        return load({"owner/set": data_folder}[name], **options)

    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", serve)
    settings = {"streaming": streaming, "max_seq_length": 128}
    found, expected = (train(data=data, **settings) for data in ("owner/set", data_folder))
    for kind in ("step", "validation"):
        assert [e.loss for e in of_kind(found, kind)] == [e.loss for e in of_kind(expected, kind)]


def test_hf_dataset_with_its_splits_and_fields(cli, config, tmp_path, rows):
    records = [{"q": f"request {n}", "a": f"answer {n}"} for n in range(10)]
    tiny.write_jsonl(tmp_path / "set" / "train.jsonl", records)
    fields = {"prompt_feature": "q", "completion_feature": "a"}
    entry = json.dumps({"path": str(tmp_path / "set")} | fields)
    shown = cli("data", "--model", config["model"], "--hf-dataset", entry, "--jsonl")[1]
    assert list(map(json.loads, shown.splitlines())) == rows(tmp_path / "set", **fields)[:8]
