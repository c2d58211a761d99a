"""Every field of a row is trained, honoured or named."""

import json
import re

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from mlxtune.config import Features
from mlxtune.data.encode.forms import read_content
from tests import tiny
from tests.data.test_files import FORMS, as_csv

HI, HELLO = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
CALL = {"name": "sky", "arguments": {"city": "Oslo"}}


@pytest.fixture
def read(rows, tmp_path):
    """The rows of some records, or of a file's whole text."""

    def run(records, name="rows.jsonl", **settings):
        text = records if isinstance(records, str) else "\n".join(map(json.dumps, records))
        (tmp_path / name).write_text(text)
        return rows(tmp_path / name, **settings)

    return run


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def answer(*parts):
    return chat(HI, {"role": "assistant", "content": list(parts)})


def trained(row, tokenizer):
    return tokenizer.decode([t for t, on in zip(row["tokens"], row["trained"], strict=True) if on])


ASKED = {"prompt": "When?\n\nIn 1990.", "completion": "Then."}
RULES = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"instruction": "When?", "Input": "In 1990.", "OUTPUT ": "Then."}, ASKED),
        ({"instruction": "When?", "context": "In 1990.", "response": "Then."}, ASKED),
        ({"instruction": "A", "input": 0, "output": 0, "system": 0},
         {"prompt": "A\n\n0", "completion": "0", "system": "0"}),
        ({"prompt": json.dumps([HI]), "completion": json.dumps([HELLO])}, chat(HI, HELLO)),
        ({"instruction": "Hi", "output": "Hello", "history": '[["Hi", "Hello"]]'},
         chat(HI, HELLO, HI, HELLO)),
        (answer({"type": "text", "value": "Hel"}, {"type": "output_text", "text": "lo"}),
         chat(HI, HELLO)),
        (answer({"type": "tool_call", "value": json.dumps(CALL)}),
         chat(HI, {"role": "assistant", "tool_calls": [CALL]})),
        (chat(RULES, HI, HELLO, system="Be brief.", weight=1, label=True), chat(RULES, HI, HELLO)),
    ],
)  # fmt: skip
def test_spellings_of_one_row(read, rows, written, meant):
    first, second = read([written, meant], train_on="assistant")
    assert first == second
    assert "not used" not in rows.said


@pytest.mark.parametrize("text", ["19.90", "1e3", "0.10000000000000000001"])
def test_a_number_is_trained_as_it_is_written(read, tokenizer, text):
    [row] = read(f'{{"prompt": "Price?", "completion": {text}}}', train_on="assistant")
    assert trained(row, tokenizer).startswith(text + "<")


@pytest.mark.parametrize("text", ['[{"value": 3}]', '{"role": "admin", "content": "x"}'])
def test_other_json_in_an_answer_stays_text(read, tokenizer, text):
    [row] = read([{"prompt": "Hi", "completion": text}], train_on="assistant")
    assert trained(row, tokenizer).startswith(text)


@pytest.mark.parametrize(
    "title", ["Text,,\n", "Text,,\nOf the shop,,\n,,\n", "Instruction\n\n", "Notes,,\nOutput,,\n"]
)
def test_a_title_that_is_the_name_of_a_field(read, title):
    records = [{"id": 1, "prompt": "Hi", "completion": "Hello"}]
    assert read(title + as_csv(records), "a.csv") == read(records)


def test_unused_fields_are_named_once_and_shown(read, rows, cli, config_file, tmp_path):
    records = [{"instruction": "When?", "context": "In 1990.", "response": "Then.", "tag": ""}] * 7
    settings = {"prompt_feature": "instruction", "completion_feature": "response"}
    read(records, **settings)
    notice = "rows.jsonl:1, 2, 3, 4, 5 and 2 more), the field context is not used."
    assert rows.said.count(notice) == 1
    assert "Only instruction, response are read." in rows.said
    assert (
        notice in cli("data", "-c", config_file(data=str(tmp_path / "rows.jsonl"), **settings))[1]
    )


@given(
    form=st.sampled_from([*FORMS.values(), lambda q, a: {"text": q + a}]),
    more=st.lists(
        st.sampled_from(["System", "input", "context", "text", "response", "x"]), unique=True
    ),
    prefer_chat=st.booleans(),
)
def test_no_field_vanishes_unannounced(prompt_format, form, more, prefer_chat):
    record = {key: f"<{key}>" for key in more} | form("<asked>", "<answered>")
    example = read_content(record, Features(), prompt_format, prefer_chat)
    seen, said = example.text + json.dumps(example.messages), " ".join(example.notices)
    unused = said.partition("not used")[0].lower()
    for key, value in record.items():
        texts = [
            word for word in ("<asked>", "<answered>", f"<{key}>") if word in json.dumps(value)
        ]
        assert all(text in seen for text in texts) or f" {key.lower()}" in unused


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"weight": "0"}, {"train": False}, {"masked": True}, {"loss_weight": 0.0},
     {"training": "false"}, {"loss": False},
     {"content": [{"type": "text", "text": "No", "train": False}]}],
)  # fmt: skip
def test_a_marked_message_is_not_trained(read, tokenizer, mark):
    bad = {"role": "assistant", "content": "No"} | mark
    [row] = read([chat(HI, bad, HI, HELLO | {"masked": False, "weight": 1})], train_on="assistant")
    assert "No" in tokenizer.decode(row["tokens"])
    assert trained(row, tokenizer).startswith("Hello")


@pytest.mark.parametrize("train_on", ["all", "assistant", "last"])
@pytest.mark.parametrize(
    "mark", [{"label": False}, {"kto_tag": "False"}, {"weight": 0}, {"masked": 1}]
)
def test_a_marked_row_is_left_out(read, rows, mark, train_on):
    assert len(read([chat(HI, HELLO, **mark), chat(HI, HELLO)], train_on=train_on)) == 1
    assert f"The field {next(iter(mark))} marks 1 row" in rows.said


def test_a_class_is_no_mark(read, rows):
    assert len(read([chat(HI, HELLO, label=0), chat(HI, HELLO, label=2)])) == 2
    assert "the field label is not used" in rows.said


def test_an_answer_is_no_mark(read):
    assert read([{"prompt": "Is it red?", "label": "false"}], completion_feature="label")


def test_the_system_prompt(read, rows):
    own = chat(HI, HELLO, system="Be long.")
    found = read([chat(HI, HELLO), own, {"text": "Hi"}], system_prompt="Be brief.")
    assert "only for chats, so it is left out of 1 row" in rows.said
    assert found == read([chat(RULES, HI, HELLO), own, {"text": "Hi"}])


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [10, 11, 12, 13], "labels": [-100, -100, 12, 13]},
        {
            "input_ids": [0, 10, 11, 12, 13],
            "attention_mask": [0, 1, 1, 1, 1],
            "labels": [0, 10, -100, 12, 13],
        },
        {"input_ids": [10, 11, 12, 13], "completion_mask": [0.0, 0.0, 1.0, 1.0]},
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_token_ids(read, record, name):
    found = read(as_csv([record]) if name == "a.csv" else [record], name)
    assert found == [{"tokens": [10, 11, 12, 13], "trained": [0, 0, 1, 1]}]


PAIR = {"prompt": "Name a fruit.", "chosen": "A cherry.", "rejected": "A brick."}


@pytest.mark.parametrize(
    ("objective", "record"), [("sft", chat(HI, HELLO)), ("dpo", PAIR), ("orpo", PAIR)]
)
def test_what_is_printed_trains_as_the_rows_do(read, train, objective, record):
    settings = {"objective": objective, "train_on": "assistant"}
    printed = read([record], **settings)
    assert read(printed, **settings) == printed
    settings |= {"iters": 2, "val_batches": 0}
    runs = [train(train_data=given, **settings) for given in ([record], printed)]
    assert len({tuple(e.loss for e in run if e.event == "step") for run in runs}) == 1


@pytest.mark.parametrize("empty", ["", None])
def test_all_pairs_of_a_table_get_the_template(read, rows, tmp_path, empty):
    records = [PAIR | {"system": empty}, PAIR | {"system": "Be brief."}]
    asked = PAIR | {"prompt": [{"role": "user", "content": PAIR["prompt"]}]}
    expected = read([asked, asked | {"system": "Be brief."}], objective="dpo")
    assert read(records, objective="dpo") == expected
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert rows(tmp_path / "a.parquet", objective="dpo") == expected


@pytest.mark.parametrize("fields", [{}, {"system": "Be brief."}])
def test_an_empty_chosen_answer_teaches_nothing(read, rows, fields):
    table = as_csv([PAIR | fields | change for change in ({"chosen": " "}, {}, {"rejected": ""})])
    assert len(read(table, "a.csv", objective="dpo")) == 2
    assert "The chosen answer is empty in 1 row" in rows.said
    assert "The rejected answer is empty in 1 row" in rows.said


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [10, 11, 12], "labels": [11, 12, -100]}, "at entry 1. .* Do not shift"),
        ({"input_ids": [10, 11], "labels": [10]}, "labels has 1 entries, but input_ids has 2"),
        ({"input_ids": [10, -100]}, "no token id"),
        ({"input_ids": [10, 10**6]}, "beyond the model's vocabulary"),
        ({"input_ids": [[10, 11]]}, "list of whole numbers"),
        ({"ids": [10, 11]}, r"or input_ids\. Other names go in [\w ,]*\.$"),
        (answer({"type": "text"}), "has no text"),
        (
            answer({"type": "text", "text": "a", "weight": 0}, {"type": "text", "text": "b"}),
            "only some",
        ),
        (chat(HI, HELLO | {"train": "never"}), "train in message 2 should be true, false"),
        (chat(HI, HELLO | {"train_detail": [{"train": False}]}), "only whole messages"),
        (chat(HI, HELLO, chat_template_kwargs=[1]), "should be an object"),
        ({"prompt": str([HI]), "completion": "Hello"}, "not valid JSON"),
    ],
)
def test_what_cannot_be_honoured_is_refused(refusal, tmp_path, record, message):
    said = refusal(tiny.write_jsonl(tmp_path / "a.jsonl", [record]))
    assert re.search(f"a.jsonl:1: .*{message}", said)
