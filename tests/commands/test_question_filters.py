"""What `mlxtune questions` asks about, and which of the model's questions and answers it keeps."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxtune.config import Config
from mlxtune.documents.passage import Passage
from mlxtune.questioning import asking, filters
from mlxtune.questioning.sentences import sentences

HIVES = "The club keeps 14 hives on the roof, and 3 in the orchard."
HONEY = "Honey is harvested in July."
PASSAGE = Passage("bees.md", "Bee club", f"{HIVES} {HONEY}")
FACT = "The club keeps 14 hives on the roof."
HOW_MANY = "How many hives are on the roof?"


@pytest.mark.parametrize(
    "expected",
    [
        ["The road is named after M. Theo Kearney.", "It is lined with palm trees, e.g. dates."],
        ["The old service was broadcast from 19.2°E.", "The average family size was 3.62."],
        ["The average household size was 3.1.", "There were 111,529 families."],
        ["蜂箱放在屋顶上，一共有十四个。", "蜂蜜每年七月收获一次，然后装瓶。"],  # noqa: RUF001
    ],
)
def test_sentences_end_at_full_stops_that_are_no_abbreviations(expected):
    assert sentences(" ".join(expected)) == expected


def test_an_item_a_row_and_a_block_of_code_are_each_asked_about():
    parts = [
        "- Wear a veil whenever you open a hive",
        "| Smoker and fuel | Shed. Top shelf |",
        "```\nweigh --hive 4. Then wait\n\nlog it\n```",
    ]
    assert sentences("\n".join(parts)) == parts


@given(st.text("ab Z.?。\n-|`1", max_size=1200))
def test_every_letter_is_in_a_sentence(text):
    def letters(of):
        return [each for each in of if each.isalnum()]

    assert letters("".join(sentences(text))) == letters(text)


@pytest.mark.parametrize(
    ("fact", "is_kept"),
    [
        (FACT, True),
        ("The bee club keeps a hive in the orchard.", True),
        ("The club keeps 15 hives on the roof.", False),
        ("The club keeps 14 hives in the cellar.", False),
        ("It is a bee club.", False),
    ],
)
def test_a_fact_has_only_the_passages_words(fact, is_kept):
    assert filters.is_faithful(fact, PASSAGE) == is_kept


def test_a_fact_in_other_words_is_not_new_but_one_with_another_number_is():
    assert not filters.is_new("On its roof the bee club keeps 14 hives.", [HONEY, FACT], PASSAGE)
    assert filters.is_new("The club keeps 3 hives on the roof.", [HONEY, FACT], PASSAGE)


@pytest.mark.parametrize(
    ("question", "fault"),
    [
        (HOW_MANY, None),
        ("Where does the bee club have its hives?", None),
        ("The hives are on the roof.", filters.NOT_A_QUESTION),
        ("Sure!\nHow many hives are on the roof?", filters.NOT_A_QUESTION),
        ("According to the passage, how many hives are on the roof?", filters.NEEDS_PASSAGE),
        ("How many hives were on the roof in 2015?", filters.UNSUPPORTED),
        ("Which company built the Petrel?", filters.UNSUPPORTED),
    ],
)
def test_questions(question, fault):
    assert filters.question_fault(question, FACT, PASSAGE) == fault


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (FACT, None),
        ("14.", None),
        ("There are 3 hives on the roof.", filters.UNSUPPORTED),  # The passage has a 3 elsewhere.
        ("There are 14 hives, painted yellow by local schools.", filters.UNSUPPORTED),
        ("I do not know.", filters.UNSUPPORTED),
        ("There are hives on the roof.", filters.NO_ANSWER),
        ("The text says 14.", filters.NEEDS_PASSAGE),
    ],
)
def test_answers(answer, fault):
    assert filters.answer_fault(HOW_MANY, answer, FACT, PASSAGE) == fault


def test_each_sentence_is_asked_about_and_each_answer_sees_the_passage(monkeypatch):
    requests = []
    stages = [
        [f"- {FACT}\n- Bees are insects.", None, *[""] * 4],
        # There are two tries for the one listed fact, and two for each sentence.
        [HOW_MANY, None, "When is honey harvested?"],
        [HOW_MANY.lower(), "What is in the orchard?", "July."],
        [FACT, None, "In August."],
    ]

    def replies(_writer, chats, _sampling):
        requests.append([chat[-1]["content"] for chat in chats])
        return stages.pop(0)

    monkeypatch.setattr(asking._Writer, "_replies", replies)
    session = SimpleNamespace(config=Config())
    written = asking.write_questions(session, PASSAGE, per_fact=2)

    assert written.pairs == [(HOW_MANY, FACT)]
    assert written.dropped == {
        filters.REPEATED: 1,
        filters.UNFINISHED: 2,
        filters.NOT_A_QUESTION: 1,
        filters.UNSUPPORTED: 1,
    }
    _, without_title, _, for_answers = requests
    assert without_title == [FACT, HIVES, HONEY]
    assert all(request.startswith(PASSAGE.with_title) for request in for_answers)
