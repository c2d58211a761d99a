"""Which tokens a row has, and which of them are trained."""

import itertools
import json
from pathlib import Path

import pytest
from mlx_lm.tuner.datasets import ChatDataset
from mlx_lm.utils import load_tokenizer

from tests import tiny
from tests.data import templates

CALL = {"name": "add", "arguments": {"x": 1}}
TOOL = {"name": "add", "parameters": {"type": "object"}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Add one"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "It is 2 é"},
]
SAID = json.dumps(CALL)


@pytest.fixture
def one_row(rows, tmp_path):
    def run(record, template=None, **settings):
        if template:
            (tmp_path / "t.jinja").write_text(template)
            settings["chat_template"] = str(tmp_path / "t.jinja")
        [row] = rows(tiny.write_jsonl(tmp_path / "a.jsonl", [record]), **settings)
        return row

    return run


def trained_pieces(row, tokenizer):
    runs = itertools.groupby(zip(row["tokens"], row["trained"], strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("LLAMA3", ["yes<|eot_id|>", f"<|python_tag|>{SAID}<|eom_id|>", "It is 2 é<|eot_id|>"]),
        ("MISTRAL", [" yes</s>", f"[TOOL_CALLS]{SAID}</s>", " It is 2 é</s>"]),
        ("GEMMA", ["yes<end_of_turn>", f"{SAID}<end_of_turn>", "It is 2 é<end_of_turn>"]),
        ("QWEN3", ["yes<|im_end|>", f"{SAID}<|im_end|>", "<think></think>It is 2 é<|im_end|>"]),
        ("R1", ["yes</s>", f"{SAID}</s>", "It is 2 é</s>"]),
        ("HARMONY", ["yes<|im_end|>", f"{SAID}</s>", "It is 2 é</s>"]),
        ("NO_MARKER", ["yes\n", "It is 2 é\n</s>"]),
    ],
)
@pytest.mark.parametrize("has_offsets", [True, False])
def test_every_answer_and_nothing_else(
    one_row, tokenizer, monkeypatch, style, expected, has_offsets
):
    monkeypatch.setattr(type(tokenizer), "is_fast", has_offsets)
    has_calls = style != "NO_MARKER"
    chat = [m for m in CHAT if has_calls or (m["role"] != "tool" and "tool_calls" not in m)]
    row = one_row({"messages": chat}, getattr(templates, style))
    assert trained_pieces(row, tokenizer) == expected
    assert row["tokens"].count(tiny.BOS) == 1
    assert row["tokens"][0] == tiny.BOS


def test_the_built_in_template(one_row, tokenizer):
    row = one_row({"messages": CHAT, "tools": [TOOL]}, chat_template="chatml", train_on="assistant")
    call = f"<tool_call>\n{SAID}\n</tool_call>"
    assert trained_pieces(row, tokenizer) == [f"{t}<|im_end|>" for t in ("yes", call, "It is 2 é")]


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("assistant", ["a<|im_end|>", "<think>again</think>a<|im_end|>"]),
        ("last", ["<think>again</think>a<|im_end|>\n"]),
    ],
)
def test_earlier_reasoning_that_the_template_drops(one_row, tokenizer, train_on, expected):
    said = ["a", "<think>first</think>a", "a", "<think>again</think>a"]
    roles = itertools.cycle(["user", "assistant"])
    chat = [{"role": next(roles), "content": text} for text in said]
    row = one_row({"messages": chat}, templates.QWEN3, train_on=train_on)
    assert trained_pieces(row, tokenizer) == expected


def test_a_turn_with_weight_0_is_not_trained(one_row, tokenizer):
    chat = [CHAT[1], CHAT[2] | {"weight": 0}, CHAT[3], CHAT[6]]
    row = one_row({"messages": chat}, train_on="assistant")
    assert trained_pieces(row, tokenizer) == ["It is 2 é<|im_end|>"]


def test_mask_prompt_means_what_it_does_in_mlx_lm(one_row, rows, model_folder):
    record = {"messages": CHAT, "tools": [TOOL]}
    theirs = ChatDataset([record], load_tokenizer(Path(model_folder)), mask_prompt=True)
    tokens, offset = theirs.process(record)
    trained = [int(place >= offset) for place in range(len(tokens))]
    assert one_row(record, mask_prompt=True) == {"tokens": tokens, "trained": trained}
    assert "leaves out 2 of 3 assistant turns" in rows.said


def test_calls_in_every_spelling(one_row, tokenizer):
    tools = [{"type": "function", "function": TOOL}]
    expected = tokenizer.apply_chat_template(CHAT, tools=tools, return_dict=False)
    as_string = CALL | {"arguments": json.dumps(CALL["arguments"])}
    for spelling in (
        {"content": None, "tool_calls": [{"type": "function", "function": as_string}]},
        {"function_call": as_string},
    ):
        chat = [*CHAT[:4], {"role": "assistant"} | spelling, *CHAT[5:]]
        assert one_row({"messages": chat, "tools": tools})["tokens"] == expected
    speakers = ["human", "gpt", "human", "function_call", "observation", "gpt"]
    turns = [
        {"from": who, "value": m["content"] or SAID}
        for who, m in zip(speakers, CHAT[1:], strict=True)
    ]
    record = {"system": "Be brief.", "conversations": turns, "tools": json.dumps([TOOL])}
    assert one_row(record)["tokens"] == expected


@pytest.mark.parametrize("text", ["hi", "<s>hi", "hi</s>", "<s>hi</s>"])
def test_text_has_one_bos_and_one_trained_end(one_row, tokenizer, text):
    row = one_row({"text": text})
    assert row == {"tokens": [*tokenizer.encode("hi"), tiny.EOS], "trained": [0, 1, 1, 1]}


def test_an_empty_request_is_reported(one_row, rows):
    one_row({"prompt": "", "completion": "a"})
    assert "empty request" in rows.said


def test_a_base_model_needs_a_template(refusal, tmp_path):
    model = tiny.save(tmp_path / "base", template=None)
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])
    assert "chat_template" in refusal(data, model=model)


def test_a_token_beyond_the_vocabulary(refusal, tmp_path):
    model = tiny.save(tmp_path / "few", vocab_size=200)
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "a b"}])
    assert "a.jsonl:2: token 225" in refusal(data, model=model)


def test_long_rows_get_one_summary(rows, tmp_path):
    records = [{"prompt": "a" * p, "completion": "b" * c} for p, c in ((1, 1), (1, 30), (40, 1))]
    whole = rows(data := tiny.write_jsonl(tmp_path / "a.jsonl", records), mask_prompt=True)
    found = rows(data, mask_prompt=True, max_seq_length=40)
    assert [row["tokens"] for row in found] == [row["tokens"][:40] for row in whole[:2]]
    lost = sum(len(row["tokens"][40:]) for row in whole)
    assert f"2 rows ({data}:2, 3) were cut to 40 tokens, losing {lost} tokens" in rows.said
    assert f"1 row ({data}:3) was skipped" in rows.said


def test_packing_loses_no_token(rows, tmp_path):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.texts(9, 5, 80))
    packed = rows(data, packing=True, max_seq_length=32)
    assert {len(row["tokens"]) for row in packed[:-1]} == {32}
    assert [t for row in packed for t in row["tokens"]] == [
        t for r in rows(data) for t in r["tokens"]
    ]
