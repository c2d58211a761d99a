"""The built-in metrics, and how a function of one's own is called."""

import asyncio
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.utils import load_tokenizer

from mlxtune.agents.episode import Episode
from mlxtune.data.cases import Case
from mlxtune.errors import InputError
from mlxtune.generation.sample import Sample
from mlxtune.graders import find_graders
from mlxtune.graders.token_f1 import token_f1
from tests import tiny
from tests.f1_oracle import compute_f1

CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
XML_CALL = (
    "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)


@pytest.fixture(scope="module")
def sample(one_block):
    tokenizer = load_tokenizer(Path(one_block))

    def make(text):
        answer = [*tokenizer.encode(text, add_special_tokens=False), tiny.EOS]
        return Sample([tiny.BOS], answer, tokenizer, [[tiny.EOS]])

    return make


@pytest.fixture(scope="module")
def grade(sample):
    def score(name, answer, expected, **fields):
        [grader] = find_graders([name])
        return grader.score(
            [Episode.of_answer(Case("a:1", "", [], expected, **fields), sample(answer))]
        )[0]

    return score


@pytest.mark.parametrize(
    ("name", "answer", "expected", "verdict"),
    [
        ("exact", "<think>\n\n</think>\n\nParis\n", " Paris", True),
        ("exact", "paris", "Paris", False),
        ("exact", "Paris", "[THINK]Rome?[/THINK]Paris", True),
        ("exact", "<think>", "", False),
        ("exact", "<s>", "<unk>", False),
        ("contains", "<think>Paris", "Paris", False),
        ("contains", "It is PARIS.", "Paris", True),
        ("contains", "<think>Paris?</think>Rome", "Paris", False),
        ("contains", "anything", "", None),
        ("number", "2 and 3 make $1,234.50.", "#### 1234.5", True),
        ("number", "5-3", "3", True),
        ("number", "It is -3", "3", False),
        ("number", "3, or rather 4", "3", False),
        ("number", "3", "three", None),
        ("json", ' {"a": [1]}\n', None, True),
        ("json", '{"a": NaN}', None, False),
        ("json", "[" * 100_000, None, False),
        ("json", "{} and more", None, False),
        (
            "tool_call",
            '<tool_call>{"arguments":{"b":2,"a":1},"name":"add"}</tool_call>',
            CALL,
            True,
        ),
        (
            "tool_call",
            '[{"function": {"name": "add", "parameters": {"a": 1, "b": 2}}}]',
            CALL,
            True,
        ),
        ("tool_call", '{"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": 2}"}', CALL, True),
        ("tool_call", CALL.replace("2", "3"), CALL, False),
        ("tool_call", CALL.replace("1", "true"), CALL, False),
        ("tool_call", f"<think>{CALL}", CALL, False),
        ("tool_call", "<|tool_call_start|>[add(b=2, a=1)]<|tool_call_end|>", CALL, True),
        ("tool_call", f"Adding.\n{XML_CALL}", XML_CALL, True),
        ("tool_call", XML_CALL.replace("2", "3"), XML_CALL, False),
        ("tool_call", CALL * 2, CALL, False),
        ("tool_call", CALL, "No call.", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_verdicts(grade, name, answer, expected, verdict):
    assert grade(name, answer, expected) == verdict


def test_a_call_that_no_parser_knows_has_to_match_to_the_letter(grade):
    calls = [{"name": "add", "arguments": {"a": 1}}]
    scores = [grade("tool_call", x, "add(a=1)", calls=calls) for x in ("add(a=1)", "add(a=2)")]
    assert scores == [1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("1/8", "0.125", "5/8"),
        ("\u22127", "-7", "7"),
        ("It is \u20137.", "-7", "7"),
        ("x = - 7", "-7", "7"),
        ("答案是-7", "-7", "7"),
        (r"x\approx-7", "-7", "7"),
        (r"-\$7", "-7", "7"),
        ("- 7", "7", "-7"),
        ("10\u201320", "20", "-20"),
        ("9 \u2212 2", "2", "-2"),
        ("It is .5", "1/2", "5"),
        ("Well...5", "5", ".5"),
        ("1e-05", "0.00001", "5"),
        (r"1.5 \times 10^{-3}", "0.0015", "-3"),
        ("3\u00d710⁸ m/s²", "3e8", "2"),
        ("2^10", "1024", "10"),
        (r"12\,\text{cm}^2", "12", "2"),
        (r"\boxed{7{,}250}", "7250", "250"),
        (r"\boxed{10,\!000}", "1e4", "0"),
        ("1 000 000", "1,000,000", "0"),
        ("1,00,000", "100000", "0"),
        ("1.234,5", "1234.5", "5"),
        ("0,5", "0.5", "5"),
        ("1,2,3", "3", "2.3"),
        (r"\boxed{42}, as step 3 shows", "42", "3"),
        (r"-\dfrac34", "-0.75", "4"),
        ("1 1/2", r"1\frac{1}{2}", "1/2"),
        ("2½", "2.5", "2"),
        (r"50\%", "0.5", "0.5%"),
        ("50%", "50", "5"),
        (r"3\sqrt{2}", "3√2", r"5\sqrt{2}"),
        (r"\frac{\pi}{2}", r"\dfrac{\pi}{2}", "2"),
        (r"2\pi", "2π", "2"),
        ("at 3:30", "3:30", "4:30"),
        ("1/0", "1/0", "0"),
        ("9e999999999999", "9e999999999999", "9"),
        pytest.param("9" * 5000, "9" * 5000, "9" * 4999, id="long"),
    ],
)
def test_a_number_is_read_whole(grade, answer, right, wrong):
    assert [grade("number", answer, right), grade("number", answer, wrong)] == [1, 0]
    assert [grade("number", right, answer), grade("number", wrong, answer)] == [1, 0]


@settings(max_examples=60)
@given(st.integers(-(10**9), 10**9), st.integers(0, 6))
def test_numbers_are_read_as_python_and_sympy_write_them(grade, digits, places):
    value = Decimal(digits).scaleb(-places)
    latex = sympy.latex(sympy.Rational(Fraction(value)))
    expected, other = str(Fraction(value)), str(Fraction(value) + 1)
    for text in (f"{value:,f}", f"{value:e}", f"{value:%}", f"${latex}$", rf"\boxed{{{latex}}}"):
        answer = f"Step 2 gives {text}."
        assert [grade("number", answer, expected), grade("number", answer, other)] == [1, 0]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"019.,-/^e%{} ²½", "000", r"\frac{", "}{", r"\times10"])))
def test_any_text_has_the_number_and_the_words_of_itself(grade, pieces):
    text = "1 or " + "".join(pieces)
    assert grade("number", text, text) == grade("contains", text, text) == 1


@pytest.mark.parametrize(
    ("expected", "within", "not_within"),
    [
        ("4", "42, or 4.", "42"),
        ("4", "4km", "4.5, -4, 3/4, 0.4, 4,000 or A4"),
        ("correct", "_Correct_!", "incorrect"),
        ("spam", "spam-like", "not_spam"),
        ("лёд", "ЛЁД.", "гололёд"),
        ("कम", "यह कम है", "कमी"),
        ("C++", "C++17", "ABC++"),
        ("北京", "首都是北京市", "南京"),
        ("42", "答案是42。", "答案是142。"),
        ("四", "是四个", "四十二"),
        ("서울", "서울입니다", "부산"),
    ],
)
def test_contains_finds_whole_words_and_numbers(grade, expected, within, not_within):
    assert [grade("contains", text, expected) for text in (within, not_within)] == [1, 0]


def test_async_functions_keep_one_loop_even_within_another(sample):
    async def waiting(completions):
        loops.add(asyncio.get_running_loop())
        return [1]

    async def leaving(completions):
        sys.exit()

    async def as_in_a_notebook():
        return grader.score(episodes)

    loops = set()
    episodes = [Episode.of_answer(Case("a:1", "", []), sample("a"))]
    grader, other = find_graders([waiting, leaving])
    assert grader.score(episodes) == [1]
    with pytest.raises(InputError, match="SystemExit"):
        other.score(episodes)
    assert asyncio.run(as_in_a_notebook()) == [1]
    assert len(loops) == 1


def test_what_a_function_changes_reaches_no_other_completion_or_function(sample):
    def appending(prompts, completions, hints):
        for prompt, completion, own in zip(prompts, completions, hints, strict=True):
            prompt += completion
            own["seen"].append(completion.pop())
        return [len(p) + len(own["seen"]) for p, own in zip(prompts, hints, strict=True)]

    prompt = [{"role": "user", "content": "Hi"}]
    case = Case("a:1", prompt, [], columns={"hints": {"seen": []}}, is_text=False)
    for grader in find_graders([appending, appending]):
        assert grader.score([Episode.of_answer(case, sample(text)) for text in "ab"]) == [3, 3]


PIECES = ["The", "a", "an", "theme", "Paris", "paris", "1,000", "don't", "\u2013", "é", *" .-_\n("]
PHRASES = st.lists(st.sampled_from([*PIECES, " ", " "]), max_size=12).map("".join)


@given(PHRASES, PHRASES.filter(str.strip))
@settings(max_examples=200, deadline=None)
def test_f1_is_squads(answer, expected):
    assert token_f1(answer, expected) == pytest.approx(compute_f1(expected, answer))


@pytest.mark.parametrize(
    ("answer", "expected", "answers", "score"),
    [
        ("<think>Rome</think>In the city of Paris.", "Paris", None, 2 / 5),
        ("<think>Paris", "Paris", None, 0),
        ("<think>", "A", None, 0),
        ("Paris", "", None, None),
        ("Paris", None, {"text": [], "answer_start": []}, None),
        ("old Paris", "Rome", ["Rome", "Paris", "in old town Paris"], 2 / 3),
        ("Paris", None, {"text": ["Rome", "Paris"], "answer_start": [1, 7]}, 1),
        ("Paris", None, [{"text": "Paris", "answer_start": 7}], 1),
        ("1889", None, [1889], 1),
        ("Paris", "Paris", "a column that means something else", 1),
        ("首都是“北京”。", "北京", None, 4 / 7),
        ("\uff11\uff19\uff16\uff14年、東京タワー", "1964年", None, 4 / 9),
    ],
)
def test_f1_takes_the_best_of_the_right_answers(grade, answer, expected, answers, score):
    assert grade("f1", answer, expected, columns={"answers": answers}) == pytest.approx(score)
