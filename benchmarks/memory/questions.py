"""The footprint of `mlxtune questions` for ten times the documents, with a tiny model."""

from unittest import mock

import mlxtune
from benchmarks.support import targets
from benchmarks.support.pages import write_pages
from benchmarks.support.processes import in_own_process
from mlxtune.device import system
from mlxtune.questioning import job
from mlxtune.questioning.asking import write_questions
from mlxtune.questioning.sentences import sentences
from tests import scripted

PAGES = 20
ROWS_FOR_A_SENTENCE = 12


def with_every_question_kept(session, passage, _per_fact):
    """Let the model try once a fact. Nothing that it writes passes, so rows are made up."""
    written = write_questions(session, passage, 1)
    written.pairs = [
        (f"{number}: {sentence}?", sentence)
        for sentence in sentences(passage.text)
        for number in range(ROWS_FOR_A_SENTENCE)
    ]
    return written


def measure(scratch, pages):
    """Return the rows, and the process's peak in MB over a first run and one after an edit."""
    settings = {
        "model": scripted.save(scratch / "model", ["No."]),
        "data": write_pages(scratch / "pages", pages),
        "output": scratch / "questions.jsonl",
    }
    with mock.patch.object(job, "write_questions", with_every_question_kept):
        rows = mlxtune.questions(**settings, quiet=True).rows
        (scratch / "pages" / "0.md").write_text("This page has been written anew.", "utf-8")
        assert mlxtune.questions(**settings, quiet=True).outdated
    return rows, system.highest_process_bytes() / 1e6


def main(_scratch):
    peaks = []
    for pages in (PAGES, 10 * PAGES):
        rows, megabytes = in_own_process(measure, pages)
        targets.figure(f"peak MB for {pages} pages, which give {rows:,} rows", megabytes)
        peaks.append(megabytes)
    targets.at_most("peak memory, ten times the documents", peaks[1] / peaks[0], 1.05)
