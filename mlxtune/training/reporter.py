"""Hand a run's events to all who listen, and sum them up in its `Result`."""

import dataclasses
import logging
import math
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from mlxtune import events
from mlxtune.config import Config
from mlxtune.device.meter import Reading
from mlxtune.errors import MlxtuneError, format_list
from mlxtune.output import metrics
from mlxtune.output.terminal import Display
from mlxtune.output.trackers import Trackers
from mlxtune.places import BEST_FOLDER
from mlxtune.session.batch_source import TrainingBatch
from mlxtune.session.loss_runner import Metrics, means
from mlxtune.session.progress import Progress
from mlxtune.session.ranks import Ranks
from mlxtune.session.session import Update
from mlxtune.training.folder import RunFolder
from mlxtune.training.summary import NextCommands

log = logging.getLogger(__name__)

_MAX_SKIPS_IN_A_ROW = 3
_COMPARED_STEPS = 20


@dataclass
class Result:
    """How a run ended. A loss is the last of its kind, or None if there was none.

    `history` has all the run's events as they are in `metrics.jsonl`, also those before a resume.
    """

    adapter_path: Path
    iters: int = 0
    train_loss: float | None = None
    valid_loss: float | None = None
    test_loss: float | None = None
    peak_bytes: int = 0
    history: list[dict[str, Any]] = field(default_factory=list, repr=False, compare=False)


@dataclass(frozen=True)
class Outcome:
    """What an iteration gave: each row's metrics, and any update. It `started` at that time."""

    metrics: list[Metrics]
    update: Update | None
    learning_rate: float
    started: float


class Reporter:
    """Sends events to the run's folder, the terminal, the trackers and the callbacks.

    Only rank 0 has the first three. While the reporter is entered, a progress bar shows.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        folder: RunFolder | None,
        callbacks: Iterable[events.Callback],
        quiet: bool,
    ) -> None:
        self._result, self._ranks, self._folder = Result(Path(config.adapter_path)), ranks, folder
        # The history is kept on disk, because in memory it would grow with every iteration.
        self._history = (folder.path if folder else ranks.scratch) / metrics.FILE
        self._callbacks = list(callbacks)
        self._every, self._has_rewards = config.steps_per_report, config.method.has_rewards
        self._outputs: list[Display | Trackers] = []
        if ranks.leads and not quiet:
            self._outputs.append(Display(config.steps_per_report))
        if folder:
            self._outputs.append(trackers := Trackers(config))
            weakref.finalize(self, trackers.finish)  # A loop of `step` calls has no other end.

    def __enter__(self) -> None:
        self._entered = ExitStack()
        for output in self._outputs:
            self._entered.enter_context(output)

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)

    @property
    def iters(self) -> int:
        return self._result.iters

    def start(self, progress: Progress, change: str | None, start: events.Start) -> None:
        """Report a start. `change` is what makes a resumed run's losses no longer compare."""
        if change:
            message = f"{change} has changed, so the best loss and early stopping start again."
            if aside := self._folder and self._folder.set_best_aside():
                message += f" The best adapter so far was moved to {aside}."
            self._warn(message)
        progress.divergence.is_of_rewards = self._has_rewards
        self.emit(start)

    def steps(
        self,
        progress: Progress,
        steps: list[events.Step],
        batches: Sequence[TrainingBatch],
        skipped: tuple[str, ...],
    ) -> None:
        """Raises if updates keep being skipped."""
        news = [progress.divergence.note_step(s.iter, s.loss, s.tokens) for s in steps]
        told: list[events.Event] = []
        for step, batch in zip(steps, batches, strict=True):
            is_due = batch.shown and (step.iter == 1 or step.iter % self._every == 0)
            told += [step, events.Completions(step.iter, **batch.shown)] if is_due else [step]
        self.emit(*told, *[events.Skip(progress.done, skipped)] * bool(skipped))
        self._warn(*news)
        if skipped and progress.skips_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            raise MlxtuneError(
                f"Stopped: {_MAX_SKIPS_IN_A_ROW} updates in a row had a gradient that is not"
                f" finite, the last from {format_list(skipped)}. None reached the weights. Lower"
                " learning_rate, set max_grad_norm, or use bfloat16 rather than float16."
            )

    def validation(self, progress: Progress, score: events.Validation) -> None:
        news = progress.divergence.note_validation(score.iter, score.loss)
        self.emit(score)
        self._warn(news)

    def finish(
        self, progress: Progress, iters: int, was_stopped: bool, commands: NextCommands
    ) -> None:
        if progress.done < iters and was_stopped:
            log.info("Stopped after iteration %d, as a callback asked.", progress.done)
        elif progress.done < iters:
            log.warning("Stopped early: the validation loss no longer improves.")
        if progress.divergence.findings:
            self._warn("The run has diverged, so its last adapter is probably of no use.")
        if self._folder:
            log.info("%s", "\n".join(self._summary(progress, self._folder.path, commands)))
        self.emit(events.End(progress.done))

    def emit(self, *news: events.Event) -> None:
        """Every listener gets every event before an exception is passed on, as none comes again."""
        errors: list[BaseException] = []
        for event in map(self._shared, news):
            # A callback that logs at every event must not be called for what it logs.
            callbacks = [] if isinstance(event, events.Log) else self._callbacks
            for listener in (self._record, *self._outputs, *callbacks):
                try:
                    listener(event)
                except BaseException as error:
                    errors = errors or [error]
        if errors:
            raise errors.pop()  # A reference left here would keep the traceback's arrays alive.

    def alarms_of_other_ranks(self) -> list[events.Event]:
        alarms: list[events.Event] = []
        for rank, fields in self._ranks.take("alarm"):
            fields["message"] = f"On rank {rank}: {fields['message']}"
            kind = events.Alarm if fields.pop("event") == "alarm" else events.AllClear
            alarms.append(kind(**fields))
        return alarms

    def result(self) -> Result:
        return dataclasses.replace(self._result, history=metrics.read(self._history))

    def _summary(self, progress: Progress, run: Path, commands: NextCommands) -> Iterator[str]:
        losses, last = progress.divergence, self._result.valid_loss
        if losses.first_validation_loss is not None and last is not None:
            first, last = map(losses.shown, (losses.first_validation_loss, last))
            yield f"The validation {losses.measure} went from {first:.3f} to {last:.3f}."
        elif losses.steps:
            yield from _course_of_training(metrics.read(self._history))
        if progress.best_iter in (None, progress.done):
            yield f"The {'best ' * bool(progress.best_iter)}adapter is in {run}."
        elif not progress.best_iter:
            yield "It never improved. Look at mlxtune data, and try another learning_rate."
        else:
            run /= BEST_FOLDER
            figure = f"{losses.measure} of {losses.shown(progress.best_loss or 0):.3f}"
            best = f"of iteration {progress.best_iter:,} with a {figure}"
            yield f"The best adapter, {best}, is in {run}."
        if progress.best_iter is not None and (command := commands.evaluating(run)):
            yield f"Compare it with the base model: {command}"
        if command := commands.chatting(run):
            yield f"Talk to it: {command}"

    def _warn(self, *messages: str | None) -> None:
        """For what all ranks find alike, so that it is said once."""
        for message in filter(None, messages) if self._ranks.leads else []:
            log.warning("%s", message)

    def _shared(self, event: events.Event) -> events.Event:
        """Rank 0 keeps the record, so the others tell it of their alarms."""
        ranks = self._ranks
        if isinstance(event, events.Alarm | events.AllClear) and not event.rank and not ranks.leads:
            event = dataclasses.replace(event, rank=ranks.rank)
            ranks.post("alarm", dataclasses.asdict(event))
        return event

    def _record(self, event: events.Event) -> None:
        result = self._result
        result.iters = event.iter
        if isinstance(event, events.Step | events.Validation):
            name = {"step": "train", "validation": "valid", "test": "test"}[event.event]
            setattr(result, f"{name}_loss", event.loss)
            result.peak_bytes = max(result.peak_bytes, event.peak_bytes)
        self._folder.record(event) if self._folder else metrics.append(self._history, event)


def _course_of_training(history: list[dict[str, Any]]) -> Iterator[str]:
    """Compare the mean loss of the first few iterations with that of the last few."""
    steps = (event for event in history if event["event"] == "step")
    if losses := [step["loss"] for step in steps if step["loss"] is not None]:
        few = min(_COMPARED_STEPS, math.ceil(len(losses) / 10))
        first, last = (f"{fmean(part):.3f}" for part in (losses[:few], losses[-few:]))
        course = f"was {last}" if first == last else f"went from {first} to {last}"
        yield f"The training loss {course}."


def step_events(
    done: int, batches: Sequence[TrainingBatch], outcome: Outcome, reading: Reading
) -> list[events.Step]:
    """Make an event for each of the batches that ran together, up to iteration `done`."""
    seconds = (time.perf_counter() - outcome.started) / len(batches)
    grad_norm = outcome.update.grad_norm if outcome.update else None
    steps, by_row = [], iter(outcome.metrics)
    for iteration, batch in enumerate(batches, done - len(batches) + 1):
        figures = batch.figures | means([next(by_row) for _ in batch.rows], batch.count)
        memory = dataclasses.replace(reading, peak_bytes=max(reading.peak_bytes, batch.peak_bytes))
        step = events.Step(
            iteration,
            loss=figures.pop("loss"),
            learning_rate=outcome.learning_rate,
            grad_norm=grad_norm if iteration == done else None,
            tokens=batch.tokens,
            seq_len=batch.longest or max(row.length for row in batch.rows),
            seconds=seconds,
            count=batch.count,
            metrics=figures,
            **dataclasses.asdict(memory),
        )
        steps.append(step)
    return steps
