"""Race mlxtune against both modes of mlx-lm's trainer, and compare their memory and speed."""

import gc
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx

from mlxtune.commands.bench import isolation
from mlxtune.commands.doctor import race_worker, race_workload
from mlxtune.commands.doctor.device_checks import Finding
from mlxtune.commands.doctor.privacy import without_paths
from mlxtune.commands.doctor.race_worker import MLX_LM, MLX_LM_CHECKPOINTED, MLXTUNE, Figures
from mlxtune.commands.doctor.race_workload import RaceWorkload
from mlxtune.errors import MlxtuneError, OutOfMemoryError
from mlxtune.text import size, table

_COLUMNS = ["Trainer", "Step memory", "Process", "Step time", "Tokens/s", "Loss"]
_TIMEOUT_SECONDS = 300
# How far two first losses may differ, as a share of their size.
_FLOAT32_LOSS_ERROR = 1e-5
_BFLOAT16_LOSS_ERROR = 1e-3


@dataclass(frozen=True)
class Entry:
    """How one trainer did. Without `figures`, the `failure` says why."""

    name: str
    figures: Figures | None = None
    failure: str | None = None
    out_of_memory: bool = False

    def ending(self) -> str:
        """Say how a trainer without figures ended."""
        return "did not fit" if self.out_of_memory else "failed"


@dataclass(frozen=True)
class Race(Finding):
    """The finding of a race, with its workload and each trainer's entry. mlxtune's is first."""

    workload: RaceWorkload
    trainers: list[Entry]

    def report(self) -> str:
        """Return a sentence on the workload, and a table of the figures."""
        heading = self.workload.describe()
        lines = [_COLUMNS]
        for entry in self.trainers:
            cells = self._cells(entry.figures) if entry.figures else [entry.ending()]
            blanks = [""] * (len(_COLUMNS) - 1 - len(cells))
            lines.append([entry.name, *cells, *blanks])
            if entry.figures and entry.figures.tile_tokens:
                heading += f" A tile has {entry.figures.tile_tokens:,}."
        return f"{heading}\n{table(lines)}"

    def _cells(self, figures: Figures) -> list[str]:
        return [
            size(figures.step_bytes),
            size(figures.process_bytes),
            f"{figures.seconds:.3f} s",
            f"{self.workload.rows * self.workload.tokens / figures.seconds:,.0f}",
            f"{figures.first_loss:.3f} to {figures.last_loss:.3f}",
        ]


def run(folder: Path) -> Race:
    """Run the trainers one after another, with their files in the new `folder`."""
    work = race_workload.for_this_device()
    work.save(folder)
    gc.collect()  # The workers need the memory that earlier checks have used.
    mx.clear_cache()
    names = (MLXTUNE, MLX_LM, MLX_LM_CHECKPOINTED)
    return judge(work, [_run_trainer(name, work, folder) for name in names])


def _run_trainer(name: str, work: RaceWorkload, folder: Path) -> Entry:
    arguments = [name, json.dumps(asdict(work)), str(folder), str(isolation.default_budget())]
    try:
        isolation.run_worker(race_worker.__name__, arguments, _TIMEOUT_SECONDS)
    except MlxtuneError as error:
        out_of_memory = isinstance(error, OutOfMemoryError)
        return Entry(name, failure=without_paths(error), out_of_memory=out_of_memory)
    figures = json.loads(race_worker.figures_file(folder, name).read_text(encoding="utf-8"))
    return Entry(name, Figures(**figures))


def judge(work: RaceWorkload, entries: list[Entry]) -> Race:
    """Pass a race in which the trainers did the same work, whichever of them won.

    One of mlx-lm's modes may be too large for the machine, which is a result and not a fault.
    """
    is_compared, sentences = _compare(work, entries)
    unfinished = [entry for entry in entries if not entry.figures]
    sentences += [f"{entry.name} {entry.ending()}: {entry.failure}." for entry in unfinished]
    ok = is_compared and all(entry.out_of_memory for entry in unfinished)
    return Race(ok, " ".join(sentences), work, entries)


def _compare(work: RaceWorkload, entries: list[Entry]) -> tuple[bool, list[str]]:
    """Tell whether mlxtune's figures can be compared with mlx-lm's, and say how or why not."""
    ours = entries[0].figures
    theirs = {entry.name: entry.figures for entry in entries[1:] if entry.figures}
    if not ours or not theirs:
        return False, ["Nothing could be compared."]
    for name, figures in theirs.items():
        if difference := _difference_in_work(work, ours, figures):
            return False, [f"mlxtune and {name} differ in {difference}."]
    return True, [
        f"{name} takes {figures.step_bytes / ours.step_bytes:.1f} times mlxtune's step memory and"
        f" {figures.seconds / ours.seconds:.2f} times its time."
        for name, figures in theirs.items()
    ]


def _difference_in_work(work: RaceWorkload, ours: Figures, theirs: Figures) -> str | None:
    """Say what shows that two trainers did unlike work, if anything does."""
    if ours.trained_tokens != theirs.trained_tokens:
        return f"their tokens: {ours.trained_tokens:,} and {theirs.trained_tokens:,}"
    if ours.trainable_parameters != theirs.trainable_parameters:
        counts = f"{ours.trainable_parameters:,} and {theirs.trainable_parameters:,}"
        return f"their trainable parameters: {counts}"
    allowed = _BFLOAT16_LOSS_ERROR if work.bits else _FLOAT32_LOSS_ERROR
    if not math.isclose(ours.first_loss, theirs.first_loss, rel_tol=allowed):
        return f"their first loss: {ours.first_loss:.4f} and {theirs.first_loss:.4f}"
    return None
