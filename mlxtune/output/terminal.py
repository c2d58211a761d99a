"""What people see: a progress bar on a terminal, and plain, flushed lines in a pipe."""

import logging
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any, Self, TextIO

from huggingface_hub.utils import disable_progress_bars
from rich import progress
from rich.console import Console
from rich.table import Column

from mlxtune import events, notices
from mlxtune.errors import format_list
from mlxtune.text import one_line, printable, size

_REFRESHES_A_SECOND = 2
_SHOWN_CHARACTERS = 200
_NUMBER_FORMATS = {"completion_length": ".1f", "turns": ".1f", "calls": ".1f", "sampler_kl": ".0e"}


class _NoticePrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "note: " if record.levelno >= logging.WARNING else ""
        rank = os.environ.get("MLX_RANK", "0")
        if rank != "0":  # All ranks share one terminal.
            label = f"rank {rank}: {label}"
        _write(sys.stderr, label + record.getMessage())


@contextmanager
def printing_notices() -> Iterator[None]:
    """Print the package's log on standard error, unless that is arranged already."""
    logger = notices.logger
    if any(isinstance(handler, _NoticePrinter) for handler in logger.handlers):
        yield
        return
    handler = _NoticePrinter()
    level_before = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with nullcontext() if _is_terminal(sys.stderr) else disable_progress_bars():
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level_before)


@contextmanager
def silence() -> Iterator[None]:
    """Print no notices, and none of the Hub's progress bars."""
    handler = logging.NullHandler()  # Without any, `logging` prints warnings as a last resort.
    notices.logger.addHandler(handler)
    try:
        with disable_progress_bars():
            yield
    finally:
        notices.logger.removeHandler(handler)


@contextmanager
def only_new_warnings(muted: Collection[str] = ()) -> Iterator[None]:
    """Print only progress, and each warning once, for a command that loads several models.

    Warnings whose keys are `muted` are left out too.
    """
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        key = getattr(record, "key", None)
        if record.levelno < logging.WARNING:
            return key == notices.PROGRESS
        message = record.getMessage()
        was_said = message in said
        said.add(message)
        return not was_said and key not in muted

    with ExitStack() as stack:
        for handler in notices.logger.handlers:
            handler.addFilter(is_new)
            stack.callback(handler.removeFilter, is_new)
        yield


class _Window:
    """The iterations since the last printed line."""

    def __init__(self) -> None:
        self.sums = defaultdict[str, float](float)
        self.weights = defaultdict[str, float](float)  # A step may lack some of the figures.
        self.tokens = 0
        self.seconds = 0.0
        self.highest_peak = 0

    def add(self, step: events.Step) -> None:
        # The figures of sampled batches are not means over `count`, so each step weighs the same.
        usual_weight = 1 if "completion_length" in step.metrics else step.count
        for name, value in _chief_figures(step).items():
            weight = step.metrics.get("calls", 1) if name == "failed_calls_share" else usual_weight
            self.sums[name] += weight * value
            self.weights[name] += weight
        self.tokens += step.tokens
        self.seconds += step.seconds
        self.highest_peak = max(self.highest_peak, step.peak_bytes)

    def means(self) -> dict[str, float]:
        return {name: total / (self.weights[name] or 1) for name, total in self.sums.items()}


class Display:
    """A callback that shows a run. While it is entered, it also shows a progress bar."""

    def __init__(self, steps_per_report: int) -> None:
        self._steps_per_report = steps_per_report
        self._iters = 0
        self._window = _Window()
        self._period_printed: dict[str, int] = {}
        self._bar: _TrainingBar | None = None

    def __enter__(self) -> Self:
        self._bar = _TrainingBar()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.close()
        self._bar = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Start():
                self._iters = event.iters
                if self._bar:
                    self._bar.start(event.iter, event.iters)
            case events.Step():
                self._step(event)
            case events.Log():
                self._log(event)
            case events.End():
                if self._bar:
                    self._bar.close()
            case _:
                for line in _lines_for(event):
                    _say(line)

    def _step(self, step: events.Step) -> None:
        window = self._window
        window.add(step)
        peak = f"peak {size(step.peak_bytes)}"
        speed = _speed(window.tokens / window.seconds)
        if self._bar:
            name, value = next(iter(_chief_figures(step).items()))
            self._bar.update(step.iter, f"left  {_formatted({name: value})}  {speed}  {peak}")
        if step.iter % self._steps_per_report == 0 or step.iter == self._iters:
            if size(window.highest_peak) != size(step.peak_bytes):
                peak += f" (highest {size(window.highest_peak)})"
            figures = _formatted(window.means())
            _say(f"Iter {step.iter}: {figures}, rate {step.learning_rate:.2e}, {speed}, {peak}")
            self._window = _Window()

    def _log(self, event: events.Log) -> None:
        """Print a program's own figures, but each at most as often as the loss."""
        period = event.iter // self._steps_per_report
        due = {
            name: value
            for name, value in event.metrics.items()
            if self._period_printed.get(name) != period
        }
        if due:
            self._period_printed |= dict.fromkeys(due, period)
            _say(f"Iter {event.iter}: {_formatted(due)}")


def _lines_for(event: events.Event) -> Iterator[str]:
    """Yield what to print for an event whose text does not depend on earlier ones."""
    when = f"Iter {event.iter}"
    match event:
        case events.Test():
            figures = _chief_figures(event)
            if not event.metrics:
                figures["perplexity"] = math.exp(min(event.loss, 700))
            yield f"Test {_formatted(figures)}"
        case events.Validation():
            cost = f"{event.seconds:.1f} s, peak {size(event.peak_bytes)}"
            yield f"{when}: validation {_formatted(_chief_figures(event))} ({cost})"
        case events.SampleAnswer():
            yield f"{when}: sample {event.number}"
            yield f"  Prompt: {one_line(event.prompt, -_SHOWN_CHARACTERS)}"
            yield f"  Answer: {one_line(event.answer)}"
        case events.Skip():
            rows = format_list(event.rows)
            yield f"{when}: update skipped; the gradient is not finite for {rows}"
        case events.Alarm():
            yield f"{when}: MEMORY ALARM. {event.message}"
        case events.AllClear():
            yield f"{when}: memory alarm withdrawn. {event.message}"
        case events.Save():
            yield f"{when}: saved {event.path}"


class _TrainingBar:
    """A progress bar, on a terminal or in a notebook."""

    def __init__(self) -> None:
        self._progress = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", table_column=Column(no_wrap=True)),
            console=Console(soft_wrap=True),
            speed_estimate_period=3600,
            refresh_per_second=_REFRESHES_A_SECOND,
            transient=True,
        )
        self._task = self._progress.add_task("")
        self._in_notebook: Any = None
        self._drawn_at = 0.0

    def start(self, done: int, iters: int) -> None:
        self._progress.reset(self._task, total=iters, completed=done)
        if self._progress.console.is_jupyter:  # rich's own live display would need ipywidgets.
            if not self._in_notebook:
                display = import_module("IPython.display").display
                self._in_notebook = display(self._progress, display_id=True)
        elif _is_terminal(sys.stdout):
            self._progress.start()

    def update(self, done: int, status: str) -> None:
        self._progress.update(self._task, completed=done, description=status)
        if self._in_notebook and time.monotonic() > self._drawn_at + 1 / _REFRESHES_A_SECOND:
            self._in_notebook.update(self._progress)
            self._drawn_at = time.monotonic()

    def close(self) -> None:
        if self._in_notebook:
            self._in_notebook.update(self._progress)
        elif self._progress.live.is_started:
            with suppress(OSError):
                self._progress.stop()


def _chief_figures(event: events.Step | events.Validation) -> dict[str, float]:
    """Return the figures to print, the most telling first.

    A reward says more than the loss that goes with it. Its parts show if there are several.
    """
    if "reward_std" not in event.metrics:
        return {"loss": event.loss} | event.metrics
    parts = {}
    others = {}
    for name, value in event.metrics.items():
        if fnmatchcase(name, "rewards/*/mean"):
            parts[name.removesuffix("/mean")] = value
        elif not name.startswith("rewards/"):
            others[name] = value
    figures = {"reward": event.metrics["reward"]}
    if len(parts) > 1:
        figures |= parts
    return figures | others


def _formatted(figures: dict[str, float]) -> str:
    figures = dict(figures)
    failed_share = figures.pop("failed_calls_share", 0) if "calls" in figures else 0
    texts = []
    for name, value in figures.items():
        usual = ".0%" if name.endswith(("accuracy", "_share")) else ".3f"
        text = f"{name.replace('_', ' ')} {value:{_NUMBER_FORMATS.get(name, usual)}}"
        if name == "calls" and failed_share:
            text += f" ({failed_share:.0%} failed)"
        texts.append(text)
    return ", ".join(texts)


def _speed(tokens_per_second: float) -> str:
    decimals = 0 if tokens_per_second >= 10 else 2
    return f"{tokens_per_second:,.{decimals}f} tokens/s"


def _say(line: str) -> None:
    _write(sys.stdout, line)  # While the bar is up, rich prints this above it.


def _write(stream: TextIO | None, line: str) -> None:
    """Print a line. Neither a closed stream nor its encoding may end a run before it is saved."""
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError):
        text = printable(line).encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=stream, flush=True)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and not getattr(stream, "closed", False) and stream.isatty()
