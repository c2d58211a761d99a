"""The commands that a run suggests as it ends. Each works as it is printed, or is not suggested."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from mlxtune.config import Config
from mlxtune.graders import metric_flags


@dataclass(frozen=True)
class NextCommands:
    """A run `needs_python` to be scored if a program has passed its rows or its objective."""

    config: Config
    needs_python: bool

    def evaluating(self, run: Path) -> str | None:
        flags = metric_flags(self.config)
        if flags is None or self.needs_python:
            return None
        return self._command("eval", run, flags)

    def chatting(self, run: Path) -> str | None:
        return self._command("chat", run, [])

    def _command(self, name: str, run: Path, flags: list[str]) -> str | None:
        if not self.config.model:  # It was passed from Python, without a name.
            return None
        if self.config.trust_remote_code:
            flags = [*flags, "--trust-remote-code"]
        place = f"./{run}" if str(run).startswith("-") else str(run)
        return shlex.join(["mlxtune", name, place, *flags])
