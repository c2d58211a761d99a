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


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "note: " if record.levelno >= logging.WARNING else ""
        if (rank := os.environ.get("MLX_RANK", "0")) != "0":  # All ranks share one terminal.
            label = f"rank {rank}: {label}"
        _write(sys.stderr, label + record.getMessage())


@contextmanager
def printing_notices() -> Iterator[None]:
    """Print the package's log on standard error, unless that is arranged already."""
    logger = logging.getLogger("mlxtune")
    if any(isinstance(handler, _Notices) for handler in logger.handlers):
        yield
        return
    handler, level = _Notices(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with nullcontext() if _is_terminal(sys.stderr) else disable_progress_bars():
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def silence() -> Iterator[None]:
    """Print no notices, and none of the Hub's progress bars."""
    with disable_progress_bars():
        yield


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
        was_said = (message := record.getMessage()) in said
        said.add(message)
        return not was_said and key not in muted

    with ExitStack() as stack:
        for handler in logging.getLogger("mlxtune").handlers:
            handler.addFilter(is_new)
            stack.callback(handler.removeFilter, is_new)
        yield


class _Window:
    """The iterations since the last printed line."""

    def __init__(self) -> None:
        self.sums = defaultdict[str, float](float)
        self.count = self.tokens = self.seconds = 0.0
        self.highest_peak = 0

    def add(self, step: events.Step) -> None:
        weight = 1 if "completion_length" in step.metrics else step.count
        for name, value in _chief(step).items():
            self.sums[name] += weight * value
        self.count, self.tokens = self.count + weight, self.tokens + step.tokens
        self.seconds += step.seconds
        self.highest_peak = max(self.highest_peak, step.peak_bytes)

    def means(self) -> dict[str, float]:
        return {name: total / self.count for name, total in self.sums.items()}


class Display:
    """A callback that shows a run. While it is entered, it also shows a progress bar."""

    def __init__(self, steps_per_report: int) -> None:
        self._every = steps_per_report
        self._iters = 0
        self._window = _Window()
        self._logged_at: dict[str, int] = {}
        self._bar: _Bar | None = None

    def __enter__(self) -> Self:
        self._bar = _Bar()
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
            case events.Test():
                perplexity = {"perplexity": math.exp(min(event.loss, 700))}
                _say(f"Test {_figures(_chief(event) | ({} if event.metrics else perplexity))}")
            case events.Validation():
                cost = f"{event.seconds:.1f} s, peak {size(event.peak_bytes)}"
                found = _figures(_chief(event))
                _say(f"Iter {event.iter}: validation {found} ({cost})")
            case events.Log():
                self._log(event)
            case events.SampleAnswer():
                _say(f"Iter {event.iter}: sample {event.number}")
                _say(f"  Prompt: {one_line(event.prompt, -_SHOWN_CHARACTERS)}")
                _say(f"  Answer: {one_line(event.answer)}")
            case events.Skip():
                rows = format_list(event.rows)
                _say(f"Iter {event.iter}: update skipped; the gradient is not finite for {rows}")
            case events.Alarm():
                _say(f"Iter {event.iter}: MEMORY ALARM. {event.message}")
            case events.AllClear():
                _say(f"Iter {event.iter}: memory alarm withdrawn. {event.message}")
            case events.Save():
                _say(f"Iter {event.iter}: saved {event.path}")
            case events.End() if self._bar:
                self._bar.close()

    def _step(self, step: events.Step) -> None:
        window = self._window
        window.add(step)
        peak, rate = f"peak {size(step.peak_bytes)}", window.tokens / window.seconds
        speed = f"{rate:,.{0 if rate >= 10 else 2}f} tokens/s"
        if self._bar:
            first = _figures(dict([next(iter(_chief(step).items()))]))
            self._bar.update(step.iter, f"left  {first}  {speed}  {peak}")
        if step.iter % self._every == 0 or step.iter == self._iters:
            if size(window.highest_peak) != size(step.peak_bytes):
                peak += f" (highest {size(window.highest_peak)})"
            found = _figures(window.means())
            _say(f"Iter {step.iter}: {found}, rate {step.learning_rate:.2e}, {speed}, {peak}")
            self._window = _Window()

    def _log(self, event: events.Log) -> None:
        """A figure that is logged at every iteration is printed only as often as the loss."""
        period = event.iter // self._every
        if due := {k: v for k, v in event.metrics.items() if self._logged_at.get(k) != period}:
            self._logged_at |= dict.fromkeys(due, period)
            _say(f"Iter {event.iter}: {_figures(due)}")


class _Bar:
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
            display = import_module("IPython.display").display
            self._in_notebook = self._in_notebook or display(self._progress, display_id=True)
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


def _chief(event: events.Step | events.Validation) -> dict[str, float]:
    """A reward says more than the loss that goes with it. Its parts show if there are several."""
    if "reward_std" not in event.metrics:
        return {"loss": event.loss} | event.metrics
    means = (name for name in event.metrics if fnmatchcase(name, "rewards/*/mean"))
    parts = {name.removesuffix("/mean"): event.metrics[name] for name in means}
    whole = {k: v for k, v in event.metrics.items() if not k.startswith("rewards/")}
    return {"reward": whole["reward"]} | (parts if len(parts) > 1 else {}) | whole


def _figures(values: dict[str, float]) -> str:
    def form(name: str) -> str:
        return ".0%" if name.endswith(("accuracy", "_share")) else ".3f"

    return ", ".join(f"{k.replace('_', ' ')} {value:{form(k)}}" for k, value in values.items())


def _say(line: str) -> None:
    _write(sys.stdout, line)  # While the bar is up, rich prints this above it.


def _write(stream: TextIO | None, line: str) -> None:
    """Neither a closed stream nor its encoding may end a run before it is saved."""
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError):
        text = printable(line).encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=stream, flush=True)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and not getattr(stream, "closed", False) and stream.isatty()
