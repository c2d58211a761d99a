"""Show the progress of work apart from training, such as tokenizing or predicting."""

import logging
import sys
import time
from pathlib import Path
from typing import IO, Self

from rich import progress
from rich.console import Console

from mlxtune import notices
from mlxtune.text import duration, printable

_LINE_EVERY_SECONDS = 30


class ProgressBar:
    """A bar on a terminal, and in a pipe a line now and then.

    The bar follows the count of `things` up to a `total`, or else the file that is being read.
    Work that continues begins with some `done`.
    """

    def __init__(self, title: str, things: str, total: int | None = None, done: int = 0) -> None:
        self._title = title
        self._things = things
        self._total = total
        is_terminal = bool(sys.stderr and sys.stderr.isatty())
        self._is_shown = is_terminal and notices.logger.isEnabledFor(logging.INFO)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            speed_estimate_period=3600,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(printable(title), total=total, completed=done)
        self._done_at_start = done
        self._started_at = self._said_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._is_shown:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_shown:
            self._bar.stop()

    def open(self, path: Path) -> IO[bytes]:
        """Open a file for reading, so that the bar follows how much of it has been read."""
        return self._bar.open(path, "rb", task_id=self._task) if self._is_shown else path.open("rb")

    def update(self, done: int) -> None:
        if self._is_shown and self._total:
            self._bar.update(self._task, completed=done)
        elif not self._is_shown and time.monotonic() > self._said_at + _LINE_EVERY_SECONDS:
            of_total = f" of {self._total:,}" if self._total else ""
            line = f"{self._title}: {done:,}{of_total} {self._things} so far."
            self._said_at = time.monotonic()
            if self._total and self._done_at_start < done < self._total:
                seconds_each = (self._said_at - self._started_at) / (done - self._done_at_start)
                line += f" About {duration(seconds_each * (self._total - done))} left."
            notices.inform(notices.PROGRESS, line)
