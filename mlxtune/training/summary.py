"""What a run says as it ends: how it went, where its adapter is, and what to run next."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from mlxtune.config import Config
from mlxtune.config.named_code import episode_flags
from mlxtune.graders import metric_flags
from mlxtune.output import metrics
from mlxtune.places import BEST_FOLDER
from mlxtune.session.progress import Progress

_COMPARED_STEPS = 20


@dataclass(frozen=True)
class NextCommands:
    """Writes the `eval` and `chat` commands for a run. One that would not work is None.

    A run `needs_python` to be scored if a program has passed its rows or its objective.
    """

    config: Config
    needs_python: bool

    def eval_command(self, run: Path) -> str | None:
        flags = metric_flags(self.config)
        if flags is None or self.needs_python:
            return None
        return self._command("eval", run, flags)

    def chat_command(self, run: Path) -> str | None:
        return self._command("chat", run, [])

    def _command(self, name: str, run: Path, flags: list[str]) -> str | None:
        of_episodes = episode_flags(self.config)
        if not self.config.model or of_episodes is None:  # A program passed what has no name.
            return None
        flags = [*of_episodes, *flags]
        if self.config.trust_remote_code:
            flags = [*flags, "--trust-remote-code"]
        place = f"./{run}" if str(run).startswith("-") else str(run)
        return shlex.join(["mlxtune", name, place, *flags])


def adapter_to_use(run: Path, config: Config, best_iter: int | None, last_iter: int) -> Path:
    """Return the run's folder, or its `best` if validation was best at an earlier iteration.

    A run that never improved on iteration 0 has no better adapter than its last.
    """
    if config.preferred_adapter == "last" or best_iter in (None, 0, last_iter):
        return run
    return run / BEST_FOLDER


def summary_lines(
    progress: Progress, valid_loss: float | None, run: Path, commands: NextCommands
) -> list[str]:
    """Write the last lines of the run in the folder `run`, whose last `valid_loss` is given."""
    lines = []
    losses = progress.divergence
    if losses.first_validation_loss is not None and valid_loss is not None:
        first = losses.shown(losses.first_validation_loss)
        last = losses.shown(valid_loss)
        lines.append(f"The validation {losses.measure} went from {first:.3f} to {last:.3f}.")
    elif losses.steps and (course := _course_of_training(metrics.read(run / metrics.FILE))):
        lines.append(course)

    adapter = adapter_to_use(run, commands.config, progress.best_iter, progress.done)
    if progress.best_iter is None or progress.done == 0:
        lines.append(f"The adapter is in {run}.")
    elif progress.best_iter == progress.done:
        lines.append(f"The best adapter is in {run}.")
    elif progress.best_iter == 0:
        lines.append("It never improved. Look at mlxtune data, and try another learning_rate.")
    elif adapter == run:
        lines.append(f"The last adapter is in {run}.")
    else:
        lines.append(
            f"The best adapter, of iteration {progress.best_iter:,} with a {losses.measure} of"
            f" {losses.shown(progress.best_loss or 0):.3f}, is in {adapter}."
        )

    if progress.best_iter is not None and (command := commands.eval_command(adapter)):
        lines.append(f"Compare it with the base model: {command}")
    if command := commands.chat_command(adapter):
        lines.append(f"Talk to it: {command}")
    return lines


def _course_of_training(history: list[dict[str, Any]]) -> str | None:
    """Compare the mean loss of the first few iterations with that of the last few."""
    steps = (event for event in history if event["event"] == "step")
    losses = [step["loss"] for step in steps if step["loss"] is not None]
    if not losses:
        return None
    few = min(_COMPARED_STEPS, math.ceil(len(losses) / 10))
    first = f"{fmean(losses[:few]):.3f}"
    last = f"{fmean(losses[-few:]):.3f}"
    if first == last:
        return f"The training loss was {last}."
    return f"The training loss went from {first} to {last}."
