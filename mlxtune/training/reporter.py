"""Hand a run's events to all who listen, and sum them up in its `Result`."""

import dataclasses
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxtune import events, notices
from mlxtune.config import Config
from mlxtune.device.meter import Reading
from mlxtune.errors import MlxtuneError, format_list
from mlxtune.output import metrics, sampler_kl
from mlxtune.output.terminal import Display
from mlxtune.output.trackers import Trackers
from mlxtune.session.batch_source import TrainingBatch
from mlxtune.session.loss_runner import Metrics, means
from mlxtune.session.progress import Progress
from mlxtune.session.ranks import Ranks
from mlxtune.session.session import Update
from mlxtune.training.folder import RunFolder
from mlxtune.training.summary import NextCommands, summary_lines

_MAX_SKIPS_IN_A_ROW = 3
_DIVERGED = "diverged"
_RECOVERED = "loss-recovered"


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
        self._result = Result(Path(config.adapter_path))
        self._ranks = ranks
        self._folder = folder
        # The history is kept on disk, because in memory it would grow with every iteration.
        self._history = (folder.path if folder else ranks.scratch) / metrics.FILE
        self._callbacks = list(callbacks)
        self._steps_per_report = config.steps_per_report
        self._has_rewards = config.method.has_rewards
        self._warns_of_overfitting = config.preferred_adapter == "best"
        self._sampler_check = sampler_kl.SamplerCheck()
        self._outputs: list[Display | Trackers] = []
        if ranks.leads and not quiet:
            self._outputs.append(Display(config.steps_per_report))
        if folder:
            trackers = Trackers(config)
            self._outputs.append(trackers)
            weakref.finalize(self, trackers.finish)  # A loop of `step` calls has no other end.

    def __enter__(self) -> None:
        self._entered = ExitStack()
        for output in self._outputs:
            self._entered.enter_context(output)

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)

    @property
    def iters(self) -> int:
        """The iteration of the last event."""
        return self._result.iters

    def start(self, progress: Progress, change: str | None, start: events.Start) -> None:
        """Report a start. `change` is what makes a resumed run's losses no longer compare."""
        if change:
            message = f"{change} has changed, so the best loss and early stopping start again."
            aside = self._folder.set_best_aside() if self._folder else None
            if aside:
                message += f" The best adapter so far was moved to {aside}."
            self._warn("best-starts-again", message)
        progress.divergence.is_of_rewards = self._has_rewards
        self.emit(start)

    def steps(
        self,
        progress: Progress,
        steps: list[events.Step],
        batches: Sequence[TrainingBatch],
        skipped: tuple[str, ...],
    ) -> None:
        """Report the steps that ran together, and raise if updates keep being skipped."""
        warnings: list[tuple[str, str]] = []
        for step in steps:
            if message := progress.divergence.note_step(step.iter, step.loss, step.tokens):
                key = _DIVERGED if progress.divergence.training else _RECOVERED
                warnings.append((key, message))
        for step, batch in zip(steps, batches, strict=True):
            kl = step.metrics.get(sampler_kl.FIGURE)
            if batch.episodes and kl is not None and (message := self._sampler_check.note(kl)):
                warnings.append(("sampler-differs", message))

        news: list[events.Event] = []
        for step, batch in zip(steps, batches, strict=True):
            news.append(step)
            if batch.shown and (step.iter == 1 or step.iter % self._steps_per_report == 0):
                news.append(events.Completions(step.iter, **batch.shown))
        if skipped:
            news.append(events.Skip(progress.done, skipped))
        try:
            self._record_episodes(steps, batches)  # First, so that a callback can read them.
        finally:
            self.emit(*news)

        for key, message in warnings:
            self._warn(key, message)
        if skipped and progress.skips_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            raise MlxtuneError(
                f"Stopped: {_MAX_SKIPS_IN_A_ROW} updates in a row had a gradient that is not"
                f" finite, the last from {format_list(skipped)}. None reached the weights. Lower"
                " learning_rate, set max_grad_norm, or use bfloat16 rather than float16."
            )

    def validation(self, progress: Progress, score: events.Validation) -> None:
        """Report a validation, and warn if it shows divergence, overfitting or a recovery."""
        divergence = progress.divergence
        had_diverged = bool(divergence.validation)
        message = divergence.note_validation(score.iter, score.loss)
        self.emit(score)
        if not message:
            return
        if divergence.validation:
            self._warn(_DIVERGED, message)
        elif had_diverged:
            self._warn(_RECOVERED, message)
        elif self._warns_of_overfitting:
            self._warn("overfitting", message)

    def finish(
        self, progress: Progress, iters: int, was_stopped: bool, commands: NextCommands
    ) -> None:
        """Report the end of training: why it ended, how it went, and what to do next."""
        if progress.done < iters and was_stopped:
            notices.inform(
                "stopped-by-callback",
                f"Stopped after iteration {progress.done}, as a callback asked.",
            )
        elif progress.done < iters:
            notices.warn("stopped-early", "Stopped early: the validation loss no longer improves.")
        if progress.divergence.findings:
            self._warn(
                _DIVERGED, "The run has diverged, so its last adapter is probably of no use."
            )
        if self._folder:
            lines = summary_lines(progress, self._result.valid_loss, self._folder.path, commands)
            notices.inform("summary", "\n".join(lines))
        self.emit(events.End(progress.done))

    def emit(self, *news: events.Event) -> None:
        """Send these events to every listener.

        If one raises, the rest still get theirs, since no event comes again. Then the first
        exception is passed on.
        """
        errors: list[BaseException] = []
        for event in map(self._forward_alarm, news):
            # A callback that logs at every event must not be called for what it logs.
            callbacks = [] if isinstance(event, events.Log) else self._callbacks
            for listener in (self._record, *self._outputs, *callbacks):
                try:
                    listener(event)
                except BaseException as error:
                    if not errors:
                        errors.append(error)
        if errors:
            raise errors.pop()  # A reference left here would keep the traceback's arrays alive.

    def alarms_of_other_ranks(self) -> list[events.Event]:
        """Return the alarms that have arrived from other ranks since the last call."""
        alarms: list[events.Event] = []
        for rank, fields in self._ranks.take("alarm"):
            fields["message"] = f"On rank {rank}: {fields['message']}"
            kind = events.Alarm if fields.pop("event") == "alarm" else events.AllClear
            alarms.append(kind(**fields))
        return alarms

    def result(self) -> Result:
        return dataclasses.replace(self._result, history=metrics.read(self._history))

    def _warn(self, key: str, message: str) -> None:
        """Warn on rank 0 alone, of something that all ranks find alike."""
        if self._ranks.leads:
            notices.warn(key, message)

    def _record_episodes(self, steps: list[events.Step], batches: Sequence[TrainingBatch]) -> None:
        for step, batch in zip(steps, batches, strict=True):
            if self._folder and batch.episodes:
                self._folder.record_episodes(step.iter, batch.episodes)

    def _forward_alarm(self, event: events.Event) -> events.Event:
        """If the event is an alarm, mark it with this rank and post it to rank 0 for the record."""
        ranks = self._ranks
        if isinstance(event, events.Alarm | events.AllClear) and not event.rank and not ranks.leads:
            event = dataclasses.replace(event, rank=ranks.rank)
            ranks.post("alarm", dataclasses.asdict(event))
        return event

    def _record(self, event: events.Event) -> None:
        result = self._result
        result.iters = event.iter
        if isinstance(event, events.Step | events.Validation):
            result.peak_bytes = max(result.peak_bytes, event.peak_bytes)
        if isinstance(event, events.Step):
            result.train_loss = event.loss
        elif isinstance(event, events.Test):
            result.test_loss = event.loss
        elif isinstance(event, events.Validation):
            result.valid_loss = event.loss

        if self._folder:
            self._folder.record(event)
        else:
            metrics.append(self._history, event)


def step_events(
    done: int, batches: Sequence[TrainingBatch], outcome: Outcome, reading: Reading
) -> list[events.Step]:
    """Make an event for each of the batches that ran together, up to iteration `done`."""
    seconds = (time.perf_counter() - outcome.started) / len(batches)
    grad_norm = outcome.update.grad_norm if outcome.update else None
    steps = []
    first_row = 0
    for iteration, batch in enumerate(batches, start=done - len(batches) + 1):
        row_metrics = outcome.metrics[first_row : first_row + len(batch.rows)]
        first_row += len(batch.rows)
        figures = batch.figures | means(row_metrics, batch.count)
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
