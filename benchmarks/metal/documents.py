"""From documents to an evaluated adapter, with 4-bit Llama 3 8B on an M4 Pro of 16 GB.

Two pages go through `questions`, `init`, `train` and `evaluate`, and the times are scaled to 100
pages. A dry run computes no tokens, so the replies are scripted, at lengths that real ones have.
"""

import itertools
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

import mlxtune
import twin
from benchmarks.metal import dry_runs
from benchmarks.support import targets
from benchmarks.support.pages import PAGE_WORDS, write_pages
from benchmarks.support.processes import in_own_process
from mlxtune.device import system
from mlxtune.device.limits import Budget
from mlxtune.generation.decoder import Decoder
from mlxtune.model.files import ModelFiles
from mlxtune.questioning import job
from mlxtune.questioning.asking import QUESTIONS_PER_FACT, write_questions
from mlxtune.session.cache_filling import fill_caches
from mlxtune.training import trainer
from tests.tiny import write_jsonl

MAC = "M4 Pro"
PAGES = 100
PAGES_RUN = 2
FACT_WORDS = 11
QUESTION_TOKENS = 16
ANSWER_TOKENS = 20
EVAL_ROWS = 200
METHODS = {
    "sft": {"objective": "sft"},
    "teacher: self": {"objective": "distill", "teacher": "self"},
}


@dataclass
class Cost:
    """A step's modelled time, of which `setup_seconds` do not grow with the pages."""

    seconds: float = 0
    setup_seconds: float = 0
    flops: float = 0
    peak_bytes: int = 0
    budget_bytes: int = 0

    @property
    def minutes_for_all_pages(self):
        return (self.setup_seconds + (self.seconds - self.setup_seconds) * PAGES / PAGES_RUN) / 60


@contextmanager
def measured():
    """Follow the footprint. It lags by seconds, so a reading at each wait misses no peak."""
    dry_runs.choose_mac(MAC, gibibytes=16, lag_seconds=5)
    cost = Cost(budget_bytes=Budget.of(None).target)

    def reading_after(wait):
        def wait_and_read(*arguments):
            wait(*arguments)
            cost.peak_bytes = max(cost.peak_bytes, system.process_bytes())

        return wait_and_read

    waits = {name: reading_after(getattr(mx, name)) for name in ("eval", "synchronize")}
    with twin.modelled_time(), mock.patch.multiple(mx, **waits):
        started = twin.clock()

        def end_setup():
            cost.setup_seconds = cost.setup_seconds or twin.clock() - started

        yield cost, end_setup
        cost.seconds = twin.clock() - started
        cost.flops = twin.counts()["flops"]


class Script:
    """Replies in the words of the prompt's sentence or fact.

    Each list has three of a sentence's four facts. The filters drop half of the questions: one in
    four as it is written, and one in three for its answer.
    """

    def __init__(self, model):
        self._tokenizer = ModelFiles.find(model).tokenizer()
        self._rng = np.random.default_rng(0)
        self._question_endings = itertools.cycle("???.")
        self._answer_endings = itertools.cycle("..7")

    @contextmanager
    def spoken(self):
        """Replace the tokens that are drawn. A reply to anything else runs to its limit."""
        step = Decoder.step

        def scripted_step(decoder):
            grown = step(decoder)
            for turn in grown:
                if len(turn.answer) == 1:
                    turn.script = self._reply(turn.prompt)
                if turn.script:
                    turn.answer[-1] = turn.script[len(turn.answer) - 1]
            return grown

        with mock.patch.object(Decoder, "step", scripted_step):
            yield

    def _reply(self, prompt):
        chat = self._tokenizer.decode(prompt)
        request = chat.rpartition("user\n")[2].partition("<|im_end|>")[0]
        *earlier, last = request.splitlines()
        if last.startswith("Sentence: "):
            words = _words_of(last)
            starts = self._rng.permutation([0, 3, 6, 9])[:3]
            text = "\n".join(f"- {' '.join(words[at : at + FACT_WORDS])}." for at in starts)
            return [*self._encode(text), self._tokenizer.eos_token_id]
        if "Write one short question" in chat:
            words = _words_of(last)[:5]  # The rest is left for the answer to add.
            return self._sentence("Which", words, QUESTION_TOKENS, next(self._question_endings))
        if "Which" in last:
            words = _words_of(earlier[-1] if last.startswith("Question: ") else last)
            return self._sentence("The", words, ANSWER_TOKENS, next(self._answer_endings))
        return None

    def _sentence(self, opening, words, length, ending):
        tokens = self._encode(" ".join([opening, *self._rng.choice(words, length)]))
        return [*tokens[: length - 1], *self._encode(ending), self._tokenizer.eos_token_id]

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)


def _words_of(line):
    """Return the words after a label, such as `Fact:`, or after a title in brackets."""
    return re.sub(r"^\w+: |^\(.*?\) ", "", line).lower().rstrip(".").split()


def write(_scratch, model, pages, output):
    def asking(session, passage, per_fact):
        end_setup()
        return write_questions(session, passage, per_fact)

    with (
        measured() as (cost, end_setup),
        Script(model).spoken(),
        mock.patch.object(job, "write_questions", asking),
    ):
        settings = {"model": model, "data": pages, "chat_template": "chatml"}
        summary = mlxtune.questions(**settings, output=output, quiet=True)
    return cost, summary


def train(_scratch, settings):
    def filling(session):
        end_setup()  # Filling the frozen cache, and running the teacher, grow with the pages.
        fill_caches(session)

    # As rarely as init has a long run validate.
    settings |= {"chat_template": "chatml", "steps_per_eval": mlxtune.Config().steps_per_eval}
    with measured() as (cost, end_setup), mock.patch.object(trainer, "fill_caches", filling):
        config = mlxtune.init(**settings, quiet=True)
        mlxtune.train(config, quiet=True)
    return cost, config.epochs


def evaluate(scratch, model, run, data):
    """Score as many new questions as `eval` takes of a large set."""
    lines = itertools.cycle(Path(data).read_text("utf-8").splitlines())
    held_out = [json.loads(next(lines)) for _ in range(EVAL_ROWS)]
    for number, row in enumerate(held_out):
        row["messages"][0]["content"] += f" {number}"
    file = write_jsonl(scratch / "held-out.jsonl", held_out)
    with measured() as (cost, _), Script(model).spoken():
        rows = mlxtune.evaluate(run, data=file, quiet=True)["rows"]
    return cost, rows


def report(name, cost, minutes):
    targets.at_most(f"{name}: the process's GB", cost.peak_bytes / 1e9, cost.budget_bytes / 1e9)
    targets.figure(f"{name}: minutes", minutes)


def main(scratch):
    model = dry_runs.save_model_with_real_tokenizer(scratch)
    pages, data = write_pages(scratch / "pages", PAGES_RUN), str(scratch / "questions.jsonl")
    cost, summary = in_own_process(write, model, pages, data)
    scale = PAGES // PAGES_RUN
    targets.note(
        f"{PAGES} pages of {PAGE_WORDS} words, scaled from {PAGES_RUN}: {scale * summary.passages}"
        f" passages, {QUESTIONS_PER_FACT} tries a fact, and {scale * summary.kept:,} of"
        f" {scale * (summary.kept + summary.dropped.total()):,} questions kept"
    )
    kept_share = summary.kept / (summary.kept + summary.dropped.total())
    targets.at_least("share kept, as the script intends", kept_share, 0.4)
    report("questions", cost, cost.minutes_for_all_pages)
    busy = cost.flops / twin.MACS[MAC].flops_per_second / (cost.seconds - cost.setup_seconds)
    targets.figure("questions: share of the GPU's arithmetic rate that is used", busy)
    for name, method in METHODS.items():
        run = str(scratch / method["objective"])
        settings = method | {"model": model, "data": data, "adapter_path": run}
        cost, epochs = in_own_process(train, settings)
        report(f"{name}, {epochs:g} epochs", cost, cost.minutes_for_all_pages)
        cost, rows = in_own_process(evaluate, model, run, data)
        report(f"{name}, eval of {rows} rows", cost, cost.seconds / 60)
