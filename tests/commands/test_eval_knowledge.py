"""`mlxtune eval` for a run that was to learn from documents, against mlx-lm and scikit-learn."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest

import mlxtune
from mlxtune.evaluation.general_ability import ANSWER_TOKENS, EVERYDAY_PROMPTS
from mlxtune.output import evaluation
from mlxtune.output.report.page import write_report
from tests import tiny
from tests.commands.conftest import chat
from tests.f1_oracle import compute_f1

PASSAGES = ["Cats purr. " * 3, "0123456789 " * 4, "WHO IS THERE? " * 2]


def questions(numbers):
    """Rows as `mlxtune questions` writes them, of which each third has the same passage."""
    return [
        chat(f"{n} cat", "meow") | {"teacher_context": PASSAGES[n % 3], "source": "cats.md"}
        for n in numbers
    ]


class MlxLm:
    """A model as mlx-lm runs it."""

    def __init__(self, folder, adapter=None):
        self.model, self.tokenizer = mlx_lm.load(folder, adapter_path=adapter)
        self.tokenizer.add_eos_token("<|im_end|>")

    def write(self, request, system=None, most=8):
        """Return the tokens of a prompt and of its greedy answer."""
        turns = {"system": system, "user": request}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        steps = mlx_lm.stream_generate(self.model, self.tokenizer, prompt, most)
        return prompt, [step.token for step in steps]

    def answer(self, request, system=None):
        tokens = self.write(request, system)[1]
        return self.tokenizer.decode([t for t in tokens if t not in self.tokenizer.eos_token_ids])

    def losses(self, prompt, answer):
        tokens = mx.array(prompt + answer)
        losses = nn.losses.cross_entropy(self.model(tokens[None, :-1])[0], tokens[1:])
        return np.array(losses[len(prompt) - 1 :])


@pytest.fixture(scope="module")
def run(tmp_path_factory, taught):
    """A run on questions, whose `max_seq_length` has no room for a passage."""
    folder = tmp_path_factory.mktemp("questions")
    data = tiny.write_jsonl(folder / "questions.jsonl", questions(range(30)))
    changes = {"data": data, "adapter_path": str(folder / "run"), "max_seq_length": 48}
    mlxtune.train(taught | changes | {"iters": 30, "save_every": 100}, quiet=True)
    return changes["adapter_path"]


@pytest.fixture(scope="module")
def base(one_block):
    return MlxLm(one_block)


def evaluate(run, **options):
    return mlxtune.evaluate(run, max_tokens=8, quiet=True, **options)


def test_the_three_figures_and_the_gap_are_those_of_mlx_lms_answers(run, base, one_block):
    rows = questions(range(100, 106))
    asked = [row["messages"][0]["content"] for row in rows]
    informed = [base.answer(q, row["teacher_context"]) for q, row in zip(asked, rows, strict=True)]
    for row, own in zip(rows[:4], informed, strict=False):
        row["messages"][1]["content"] = own
    expected = [row["messages"][1]["content"] for row in rows]
    plain = [base.answer(question) for question in asked]
    tuned = list(map(MlxLm(one_block, run).answer, asked))
    before, ceiling, after = (
        np.mean(list(map(compute_f1, expected, answers))) for answers in (plain, informed, tuned)
    )
    assert before < after < ceiling

    found = evaluate(run, data=rows)
    assert {row["prompt"]: row["with_context"] for row in found["answers"]} == dict(
        zip(asked, informed, strict=True)
    )
    untuned, result = found["results"]
    figures = [each["metrics"]["f1"] for each in (untuned, found["with_context"], result)]
    assert figures == pytest.approx([before, ceiling, after])
    share = (after - before) / (ceiling - before)
    assert result["gap_closed"] == {"f1": pytest.approx(share)}
    for shown in (evaluation.as_text(found), write_report(Path(run)).read_text()):
        assert f"closes {share:.0%}" in shown
        assert f"{ceiling:.3f}" in shown
        assert "high by construction" in shown


def test_general_ability_is_mlx_lms_loss_on_the_bases_own_answers(run, base, one_block, cli):
    code, out, said = cli("eval", run, "--json", "--max-tokens", 2)
    assert code == 0, said
    written = [base.write(prompt, most=ANSWER_TOKENS) for prompt in EVERYDAY_PROMPTS]
    losses = [
        np.concatenate([model.losses(*each) for each in written]).mean()
        for model in (base, MlxLm(one_block, run))
    ]
    found = json.loads(out)
    assert [each["general_loss"] for each in found["results"]] == pytest.approx(losses, rel=1e-3)
    assert losses[1] > losses[0] + 0.1
    assert "went from {:.3f} to {:.3f}".format(
        *(each["general_loss"] for each in found["results"])
    ) in evaluation.as_text(found)


def test_a_passage_that_does_not_fit_is_named_and_its_row_left_out_of_the_gap(run, caplog):
    rows = [*questions([100, 101, 102]), chat("103 cat", "meow")]
    rows[1]["teacher_context"] *= 5

    def level(prompts, completions):
        """Give each row its number, 10 more with a passage, and 5 more for the tuned answer."""
        return [
            int(p[-1]["content"][:3]) + 10 * (len(p) > 1) + 5 * (c[0]["content"] == "meow")
            for p, c in zip(prompts, completions, strict=True)
        ]

    found = evaluate(run, data=rows, metrics=level, max_seq_length=128)
    assert "with_context leaves out 1 row (test_data[1])" in caplog.text
    informed = found["with_context"]
    assert (informed["rows"], informed["rows_too_long"]) == (2, 1)
    assert informed["metrics"] == {"level": 111}
    assert informed["against_base"]["level"]["mean"] == 10
    assert found["results"][1]["gap_closed"] == {"level": 0.5}
    assert "for 2 of the 4 rows" in evaluation.as_text(found)


def test_any_of_a_questions_accepted_answers_counts(run, cli, tmp_path):
    accepted = [["purr", "meow"], ["a meow, loud"], {"text": ["bark"], "answer_start": [3]}]
    rows = [{"question": f"{n} cat", "answers": each} for n, each in enumerate(accepted, 100)]
    data = tiny.write_jsonl(tmp_path / "gold.jsonl", rows)
    found = evaluate(run, data=data)
    assert found["results"][1]["metrics"] == {"f1": pytest.approx((1 + 2 / 3 + 0) / 3)}
    assert "with_context" not in found
    assert "general_loss" in found["results"][1]
    named = evaluate(run, data=data, metrics=["exact", "contains"])["results"][1]["metrics"]
    assert named == pytest.approx({"exact": 1 / 3, "contains": 1 / 3})

    tiny.write_jsonl(tmp_path / "gold.jsonl", [*rows, {"question": "Who?", "answers": []}])
    code, _, said = cli("eval", run, "--data", data)
    assert code == 2
    assert "gold.jsonl:4: answers should list at least one" in said


def test_other_runs_get_none_of_this(taught):
    found = evaluate(taught["adapter_path"], rows=2)
    assert "with_context" not in found
    assert not {"general_loss", "gap_closed"} & found["results"][1].keys()


def test_the_setting_is_the_context_of_rows_without_their_own(train, config, base, one_block):
    rows = [chat(f"{n} cat", "meow") for n in range(4)]
    distilling = {"objective": "distill", "teacher": "self", "teacher_context": PASSAGES[1]}
    train(train_data=rows, model=one_block, iters=1, data=None, **distilling)
    tested = [chat("7 cat", "meow"), chat("8 cat", "meow") | {"teacher_context": PASSAGES[2]}]
    found = evaluate(config["adapter_path"], data=tested)
    assert {row["prompt"]: row["with_context"] for row in found["answers"]} == {
        "7 cat": base.answer("7 cat", PASSAGES[1]),
        "8 cat": base.answer("8 cat", PASSAGES[2]),
    }
    assert "by construction" not in evaluation.as_text(found)


def test_without_a_context_a_self_taught_run_has_the_plain_loss(train, config, run, one_block):
    distilling = {"objective": "distill", "teacher": "self"}
    train(train_data=questions(range(4)), model=one_block, iters=1, data=None, **distilling)
    rows = [{"question": "Who?", "answers": ["A cat"]}]
    distilled, plain = (evaluate(each, data=rows) for each in (config["adapter_path"], run))
    assert distilled["results"][0]["loss"] == pytest.approx(plain["results"][0]["loss"])


def test_a_run_on_documents_is_told_what_to_score(train, config, cli, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/cats.md").write_text("# Cats\n\nA cat purrs when it is content.\n")
    train(data=str(tmp_path / "notes"), iters=1)
    code, out, said = cli("eval", config["adapter_path"], "--max-tokens", 2)
    assert code == 0, said
    assert "name a file of questions in --data" in said
    assert "General ability" in out
    data = tiny.write_jsonl(tmp_path / "gold.jsonl", [{"question": "Who?", "answers": ["A cat"]}])
    code, out, said = cli("eval", config["adapter_path"], "--max-tokens", 2, "--data", data)
    assert (code, "--data" in said) == (0, False)
    assert "f1" in out
    assert "General ability" in out
