"""What people see: a progress bar on a terminal, and plain, flushed lines in a pipe."""

import logging
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Self, TextIO

from huggingface_hub.utils import disable_progress_bars
from rich import progress
from rich.console import Console
from rich.table import Column

from mlxtune import events
from mlxtune.errors import some
from mlxtune.text import printable, size


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "note: " if record.levelno >= logging.WARNING else ""
        if (rank := os.environ.get("MLX_RANK", "0")) != "0":  # All ranks share one terminal.
            label = f"rank {rank}: {label}"
        _write(sys.stderr, label + record.getMessage())


@contextmanager
def notices() -> Iterator[None]:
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


class _Window:
    """The iterations since the last printed line."""

    def __init__(self) -> None:
        self.sums = defaultdict[str, float](float)
        self.highest_peak = 0

    def add(self, step: events.Step) -> None:
        weight = step.tokens if step.reward_margin is None else 1  # Pairs count alike.
        for name in ("loss", "reward_margin", "reward_accuracy"):
            self.sums[name] += weight * (getattr(step, name) or 0)
        for name, value in (("weight", weight), ("tokens", step.tokens), ("seconds", step.seconds)):
            self.sums[name] += value
        self.highest_peak = max(self.highest_peak, step.peak_bytes)

    def mean(self, name: str) -> float:
        return self.sums[name] / self.sums["weight"]


class Display:
    """A callback that shows a run."""

    def __init__(self, steps_per_report: int) -> None:
        self._every = steps_per_report
        self._iters = 0
        self._window = _Window()
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", table_column=Column(no_wrap=True)),
            console=Console(soft_wrap=True),
            speed_estimate_period=3600,
            refresh_per_second=2,
            transient=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Start():
                self._iters = event.iters
                if _is_terminal(sys.stdout):
                    for task in self._bar.task_ids:
                        self._bar.remove_task(task)
                    self._bar.add_task("", total=event.iters, completed=event.iter)
                    self._bar.start()
            case events.Step():
                self._step(event)
            case events.Test():
                perplexity = f", perplexity {math.exp(min(event.loss, 700)):.3f}"
                more = _rewards(event.reward_margin, event.reward_accuracy) or perplexity
                _say(f"Test loss {event.loss:.3f}{more}")
            case events.Validation():
                cost = f"{event.seconds:.1f} s, peak {size(event.peak_bytes)}"
                more = _rewards(event.reward_margin, event.reward_accuracy)
                _say(f"Iter {event.iter}: validation loss {event.loss:.3f}{more} ({cost})")
            case events.Skip():
                rows = some(event.rows)
                _say(f"Iter {event.iter}: update skipped; the gradient is not finite for {rows}")
            case events.Alarm():
                _say(f"Iter {event.iter}: MEMORY ALARM. {event.message}")
            case events.AllClear():
                _say(f"Iter {event.iter}: memory alarm withdrawn. {event.message}")
            case events.Save():
                _say(f"Iter {event.iter}: saved {event.path}")
            case events.End():
                self._close_bar()

    def _step(self, step: events.Step) -> None:
        window = self._window
        window.add(step)
        peak = f"peak {size(step.peak_bytes)}"
        rate = window.sums["tokens"] / window.sums["seconds"]
        speed = f"{rate:,.{0 if rate >= 10 else 2}f} tokens/s"
        for task in self._bar.task_ids:
            status = f"left  loss {step.loss:.3f}  {speed}  {peak}"
            self._bar.update(task, completed=step.iter, description=status)
        if step.iter % self._every == 0 or step.iter == self._iters:
            if size(window.highest_peak) != size(step.peak_bytes):
                peak += f" (highest {size(window.highest_peak)})"
            loss = f"loss {window.mean('loss'):.3f}"
            if step.reward_margin is not None:
                loss += _rewards(window.mean("reward_margin"), window.mean("reward_accuracy"))
            _say(f"Iter {step.iter}: {loss}, rate {step.learning_rate:.2e}, {speed}, {peak}")
            self._window = _Window()

    def _close_bar(self) -> None:
        if self._bar.live.is_started:
            with suppress(OSError):
                self._bar.stop()


def _rewards(margin: float | None, accuracy: float | None) -> str:
    return "" if margin is None else f", reward margin {margin:.3f}, accuracy {accuracy:.0%}"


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
