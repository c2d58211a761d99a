"""Say in words what `mlxtune eval` found about a run that was to learn from documents."""

from collections.abc import Iterator
from typing import Any

from mlxtune.text import count, one_line

WITH_CONTEXT = "with_context"


def findings(result: dict[str, Any]) -> Iterator[str]:
    """Yield paragraphs on the gap that each run has closed, and on its general ability."""
    base, *runs = result["results"]
    if informed := result.get(WITH_CONTEXT):
        yield " ".join(_about_the_gap(informed, runs, result["rows"]))
        if informed["rows_written_by_a_model"]:
            yield (
                "In a file from mlxtune questions, a model wrote the expected answers with the"
                f" passage in view. If that was the base model, {WITH_CONTEXT} is high by"
                " construction, and the scores pay for its wording as well as for the facts."
                " Questions and answers of your own are a fairer test."
            )
    if "general_loss" in base:
        yield " ".join(_about_general_ability(base, runs))


def _about_the_gap(
    informed: dict[str, Any], runs: list[dict[str, Any]], rows: int
) -> Iterator[str]:
    yield f"{WITH_CONTEXT} is the base model with the teacher_context in its prompt."
    yield "The others answer without it."
    if informed["metrics"] and informed["rows"] < rows:
        yield f"Its figures and the gap are for {informed['rows']:,} of the {count(rows, 'row')}."
    for metric in informed["metrics"]:
        shares = {one_line(run["name"]): run["gap_closed"][metric] for run in runs}
        closed = [
            f"{name} closes {share:.0%}" for name, share in shares.items() if share is not None
        ]
        if closed:
            yield f"Of the gap in {metric} between base and {WITH_CONTEXT}, {' and '.join(closed)}."
        else:
            yield f"By {metric}, the context does not help the base model, so there is no gap."


def _about_general_ability(base: dict[str, Any], runs: list[dict[str, Any]]) -> Iterator[str]:
    before = base["general_loss"]
    yield "General ability is judged by the loss on the base model's answers to everyday prompts."
    for run in runs:
        name, after = one_line(run["name"]), run["general_loss"]
        if before is None or after is None:
            yield f"{name} has no such figure, as it needs the same base model and prompt format."
        else:
            yield f"For {name} it went from {before:.3f} to {after:.3f}."
    yield "The more it rises, the further a model has moved from how the base model answers."
