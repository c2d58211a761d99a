"""What a run of `mlxtune questions` did."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from mlxtune.errors import format_list
from mlxtune.text import count


@dataclass
class QuestionsSummary:
    """The `rows` that the `output` has now, and what this run changed.

    Of all `passages`, the model was `asked` about those that had no rows. Of their questions, some
    were `kept`, and the others were `dropped`, by reason. `without_questions` names the passages of
    which none was kept. `outdated` rows left the output, and `restored` ones came back.
    """

    output: Path
    passages: int
    rows: int = 0
    asked: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    without_questions: list[str] = field(default_factory=list)
    outdated: int = 0
    restored: int = 0

    def __str__(self) -> str:
        lines = []
        if self.asked:
            written = count(self.kept + self.dropped.total(), "question")
            lines.append(f"Kept {self.kept:,} of {written} about {count(self.asked, 'passage')}.")
        else:
            lines.append("Every passage has its questions already.")
        if self.dropped:
            reasons = (f"{number:,} {reason}" for reason, number in self.dropped.most_common())
            lines.append(f"Dropped: {', '.join(reasons)}.")
        if lacking := self.without_questions:
            lines.append(
                f"No question was kept for {count(len(lacking), 'passage')}:"
                f" {format_list(lacking, 10)}. Another seed or a larger model may find some."
            )
        covered = count(self.passages - len(lacking), "passage")
        lines.append(f"{self.output} has {count(self.rows, 'question')} about {covered}.")
        return "\n".join(lines)
