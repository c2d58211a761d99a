"""A row as the teacher reads it: with its context, and with the student's trained tokens."""

import pytest

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.tokenize import Encoded
from mlxtune.data.pipeline import as_row
from mlxtune.rows import Example, Row
from tests import tiny
from tests.data import marked, templates
from tests.data.test_templates import TWO_ANSWERS, bot, user

SELF = {"objective": "distill", "teacher": "self"}
CONTEXT = "The tide is low at four."
STYLES = {name: text for name, text in vars(templates).items() if name.isupper() and name[0] != "_"}
DEFAULT_SYSTEM = templates.turns(
    start="{% if messages[0].role != 'system' %}<|open|>system\nBe kind</s>\n{% endif %}"
)
REJECTS_SYSTEM = templates.turns(
    start="{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
)


@pytest.fixture
def show(tmp_path):
    """The student's row and the teacher's as text, with the notices as `show.said`."""

    def run(template, row, **settings):
        encoder = marked.encoder(tmp_path, template, teacher_context=CONTEXT, **SELF, **settings)
        found = marked.encode(encoder, row)
        run.said = " ".join(found.notices)
        [example] = found.for_teacher.examples
        longer = Encoded("", example.tokens, example.weights != 0)
        return marked.shown(encoder, found), marked.shown(encoder, longer)

    return run


def trained(row):
    [example] = row.examples
    return example.tokens[example.weights != 0].tolist()


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_both_train_the_tokens_that_plain_training_would(tmp_path, style, train_on):
    settings = {"template": STYLES[style], "stops": ["<|user|>"], "train_on": train_on}
    plain = marked.encoder(tmp_path, **settings)
    encoder = marked.encoder(tmp_path, teacher_context=CONTEXT, **SELF, **settings)
    starts = set()
    for chat in ([user("Q"), bot("A")], [user("Why?"), bot("So.")], TWO_ANSWERS):
        row = Row.from_bytes(as_row(marked.encode(encoder, chat), encoder, "").to_bytes(), "")
        longer = row.for_teacher
        assert (
            trained(row)
            == trained(longer)
            == trained(as_row(marked.encode(plain, chat), plain, ""))
        )
        assert CONTEXT not in encoder.tokenizer.decode(row.examples[0].tokens)
        start = encoder.tokenizer.decode(longer.examples[0].tokens[: longer.context_length])
        assert start.endswith(CONTEXT)
        starts.add(start)
    assert len(starts) == (2 if style == "MISTRAL" else 1)


def test_a_template_without_a_system_role_has_it_in_the_first_request(show):
    _, longer = show(REJECTS_SYSTEM, [user("Q"), bot("A")])
    assert longer == f"<|open|>user\n{CONTEXT}\n\nQ</s>\n<|open|>assistant\n⟦A</s>⟧\n"


def test_it_goes_before_a_system_prompt_that_both_see(show):
    own, longer = show(templates.turns(), {"prompt": "Q", "completion": "A"}, system_prompt="S")
    rest = "S</s>\n<|open|>user\nQ</s>\n<|open|>assistant\n⟦A</s>⟧\n"
    assert (own, longer) == (f"<|open|>system\n{rest}", f"<|open|>system\n{CONTEXT}\n\n{rest}")


def test_a_default_system_prompt_that_it_replaces_is_not_trained(show):
    own, longer = show(DEFAULT_SYSTEM, [user("Q"), bot("A")], train_on="all")
    both = "⟦<|open|>system\n⟧{}⟦</s>\n<|open|>user\nQ</s>\n<|open|>assistant\nA</s>\n⟧"
    assert (own, longer) == (both.format("Be kind"), both.format(CONTEXT))
    assert "they are not trained" in show.said


@pytest.mark.parametrize(
    ("row", "own"),
    [
        ({"text": "Low"}, "⟦Low</s>⟧"),
        ({"prompt": "Q:", "completion": "A"}, "Q:⟦A</s>⟧"),
        (Example([tiny.BOS, tiny.EOS]), "⟦</s>⟧"),
    ],
)
def test_it_goes_in_front_of_what_is_no_chat(tmp_path, row, own):
    encoder = marked.encoder(tmp_path, None, teacher_context=CONTEXT, chat_template="none", **SELF)
    [longer] = encoder(row, marked.Features()).for_teacher.examples
    shown = marked.shown(encoder, Encoded("", longer.tokens, longer.weights != 0))
    assert shown == f"{CONTEXT}\n\n{own}"


@pytest.mark.parametrize(("own", "seen"), [("Mine", "Mine"), ("", CONTEXT), (None, CONTEXT)])
def test_a_rows_own_context_wins_unless_it_is_blank(show, own, seen):
    assert show(None, {"text": "A", "Teacher_Context": own})[1] == f"{seen}\n\n⟦A</s>⟧"
    assert not show.said


@pytest.mark.parametrize(
    ("row", "settings", "words"),
    [
        ({"text": "Low tide"}, {"max_seq_length": 35}, "has 36 tokens, and max_seq_length is 35"),
        ({"prompt": "Q"}, {"on_policy": True, "max_seq_length": 560}, "max_completion_length"),
        ({"text": "A"}, {"packing": True}, "packing: false"),
        ({"text": "A", "teacher_context": ["B"]}, {}, "teacher_context should be text"),
    ],
)
def test_what_cannot_work_is_refused(show, row, settings, words):
    with pytest.raises(RecordError, match=words):
        show(templates.turns(), row, **settings)


def test_plain_training_reads_only_the_messages_of_a_questions_file(
    rows, cli, config_file, tmp_path
):
    chat = {"messages": [user("Q"), bot("A")]}
    plain = rows(tiny.write_jsonl(tmp_path / "plain.jsonl", [chat]))
    question = chat | {"teacher_context": CONTEXT, "source": "tides.md"}
    file = tiny.write_jsonl(tmp_path / "questions.jsonl", [question])
    assert rows(file) == plain
    assert "not used" not in rows.said
    rows(tiny.write_jsonl(tmp_path / "other.jsonl", [chat | {"source": "web"}]))
    assert "source is not used" in rows.said
    assert CONTEXT in cli("data", "-c", config_file(data=file, **SELF))[1]
