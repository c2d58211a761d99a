"""Run a sweep's candidates with the trainer, and keep its standings so that it can be resumed."""

import argparse
import gc
import json
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxtune import events, notices
from mlxtune.atomic import replacing, write_json
from mlxtune.commands.sweep import halving
from mlxtune.commands.sweep.grid import Candidate, candidates, validation_set_of_started
from mlxtune.config import Config, ConfigSource, load_config
from mlxtune.config.flags import read_flags
from mlxtune.config.yaml_file import yaml_line
from mlxtune.errors import InputError, MlxtuneError, TerminatedError, first_line
from mlxtune.output import metrics
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.output.report.history import History
from mlxtune.output.report.page import write_comparison
from mlxtune.output.report.verdict import replay
from mlxtune.output.terminal import only_new_warnings
from mlxtune.places import COMPARISON_FILE
from mlxtune.session import checkpoint
from mlxtune.text import count, printable, table
from mlxtune.training.summary import adapter_to_use
from mlxtune.training.trainer import Trainer

FORMAT_VERSION = 1
_STATE_FILE = "sweep.json"
_BEST_FILE = "best.yaml"
# These notes help with a single run, and would only mislead in a sweep.
_MUTED_NOTES = ("settings-differ", "diverged", "cache-frozen-unused")
# These may change between the start of a sweep and its resumption.
_OF_THE_MACHINE = {"adapter_path", "memory_budget", "cache_limit", "on_leak", "wired_limit"}


def run(arguments: argparse.Namespace) -> None:
    sweep(arguments.config or {}, read_flags(arguments), arguments.grid)


def sweep(source: ConfigSource, flags: Mapping[str, Any], grid: Sequence[str]) -> None:
    """Train the grid's candidates in rounds, and write the winner's config and a comparison."""
    with only_new_warnings(muted=_MUTED_NOTES):
        config = load_config(source, flags)
        home = Path(config.adapter_path)
        entrants = candidates(source, flags, grid)
        standings = _Standings(home / _STATE_FILE, entrants, config.overwrite)
        best = halving.winner(entrants, standings.loss_at)
    print(printable(f"\n{standings.as_text()}"))
    if not best:
        raise MlxtuneError("Every candidate failed or diverged. Try lower values of learning_rate.")
    _write_config(best.config, home / _BEST_FILE)
    ran = [each.folder for each in entrants if (each.folder / metrics.FILE).exists()]
    page = write_comparison(ran, home / COMPARISON_FILE)
    print(printable(f"\nThe winner is {best.name}. Its config is {home / _BEST_FILE}."))
    notices.inform("report-written", f"All runs are compared in {page}.")
    adapter = shlex.quote(str(_adapter_of(best)))
    notices.inform("next-command", f"Judge the winner: mlxtune eval {adapter}")


def _adapter_of(candidate: Candidate) -> Path:
    validations = History.read(candidate.folder).of("validation")
    lowest = min(validations, key=lambda validation: validation["loss"])
    last = validations[-1]
    return adapter_to_use(candidate.folder, candidate.config, lowest["iter"], last["iter"])


def _write_config(config: Config, path: Path) -> None:
    settings = config.model_dump(mode="json", exclude_unset=True, exclude={"resume", "overwrite"})
    text = "".join(f"{yaml_line(key, value)}\n" for key, value in settings.items())
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")


class _Standings:
    """Each candidate's lowest validation loss at the ends of its rounds, or why it has none."""

    def __init__(self, path: Path, entrants: Sequence[Candidate], overwrite: bool) -> None:
        self._path = path
        self._entrants = entrants
        self._definition = [
            each.config.model_dump(mode="json", exclude_defaults=True, exclude=_OF_THE_MACHINE)
            for each in entrants
        ]
        # By a candidate's name and then by iteration, with None where it had diverged.
        self._losses: dict[str, dict[str, float | None]] = {}
        self._failures: dict[str, str] = {}  # Not stored, since a full disk may be mended.
        self._started: list[str] = []
        if path.exists() and not overwrite:
            self._resume()

    def loss_at(self, candidate: Candidate, share: float) -> float:
        """Return a candidate's lowest validation loss up to a share of its run, or else infinity.

        It is trained first, unless it has come so far already.
        """
        batches_per_update = candidate.config.grad_accumulation_steps
        updates = math.ceil(share * candidate.iters / batches_per_update)
        until = min(candidate.iters, updates * batches_per_update)
        losses = self._losses.setdefault(candidate.name, {})
        if str(until) not in losses:
            try:
                self._train(candidate, until)
                losses[str(until)] = _lowest_loss(candidate)
            except (InputError, TerminatedError):
                raise
            except MlxtuneError as error:
                self._failures[candidate.name] = first_line(error)
                notices.warn("candidate-dropped", f"{candidate.name} is dropped. {error}")
                return math.inf
            self._store()
        loss = losses[str(until)]
        print(printable(f"{candidate.name}: {_outcome(until, loss)}"), flush=True)
        return math.inf if loss is None else loss

    def as_text(self) -> str:
        lines = [["Candidate", "Iterations", "Lowest validation loss"]]
        for each in self._entrants:
            losses = self._losses.get(each.name, {})
            until = next(reversed(losses), "0")
            loss = losses.get(until)
            if each.name in self._failures:
                result = self._failures[each.name]
            else:
                result = "diverged" if loss is None else f"{loss:.4f}"
            lines.append([each.name, f"{until} of {each.iters}", result])
        return table(lines)

    def _train(self, candidate: Candidate, until: int) -> None:
        """Start or resume a candidate's run, and stop it with a validation at iteration `until`."""
        is_started = self._can_resume(candidate)
        changes: dict[str, Any] = {"resume": is_started, "overwrite": not is_started}
        if "cache_frozen" not in candidate.config.model_fields_set:
            changes["cache_frozen"] = True  # All candidates read what the first one computes.
        if until < candidate.iters:
            changes |= {"sample_prompts": None, "test": False}

        def follow(event: events.Event) -> None:
            if isinstance(event, events.Step):
                bar.update(event.iter)
                if event.iter >= until:
                    trainer.stop()
            elif isinstance(event, events.Start) and candidate.name not in self._started:
                self._started.append(candidate.name)
                self._store()

        try:
            trainer = Trainer(
                candidate.config.model_copy(update=changes), callbacks=[follow], quiet=True
            )
            with ProgressBar(candidate.name, "iterations", until) as bar:
                if trainer.iter < until or not _is_validated(candidate, until):
                    trainer.fit()
        finally:
            trainer = None  # type: ignore[assignment]
            gc.collect()  # The model has to go before the next one loads.
            mx.clear_cache()

    def _resume(self) -> None:
        """Take over the stored standings, or refuse them if they are those of another sweep."""
        again = "To start again, pass --overwrite, or choose another adapter_path."
        try:
            state = json.loads(self._path.read_bytes())
            if state["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{self._path} was written by a newer mlxtune. Upgrade to read it."
                )
            stored = [_comparable(settings) for settings in state["candidates"]]
            self._losses = dict(state["losses"])
            self._started = list(state["started"])
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{self._path} is damaged: {first_line(error)}. {again}") from None
        if stored != [_comparable(settings) for settings in self._definition]:
            raise InputError(f"{self._path.parent} holds a sweep with other settings. {again}")
        try:
            self._check_inputs()
        except InputError as error:
            raise InputError(f"Cannot resume {self._path.parent}. {error} {again}") from None
        notices.warn("sweep-resumed", f"Resuming the sweep in {self._path.parent}. {again}")

    def _check_inputs(self) -> None:
        """Refuse a changed model or changed rows, on which new losses would not compare."""
        validation_sets = set()
        for each in self._entrants:
            if self._can_resume(each):
                validation_sets.add(validation_set_of_started(each))
                continue
            validation_sets.add(each.validation_set)
            if each.name in self._started and each.folder.is_dir():  # Its checkpoint is deleted.
                starts = History.read(each.folder).of("start")
                if starts:
                    validation_sets.add(starts[-1]["validation_set"])
        if len(validation_sets) > 1:
            raise InputError("Its candidates would no longer be validated on the same tokens.")

    def _can_resume(self, candidate: Candidate) -> bool:
        return candidate.name in self._started and (candidate.folder / checkpoint.FILE).exists()

    def _store(self) -> None:
        state = {"candidates": self._definition, "started": self._started, "losses": self._losses}
        write_json(self._path, {"format_version": FORMAT_VERSION, **state})


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Even out two values that releases store in different ways. A run checks those itself."""
    settings = {**settings}
    if settings.get("mask_prompt") is False:
        del settings["mask_prompt"]
    if settings.get("optimizer") == "adamw_torch":
        settings["optimizer"] = "adamw"
    return settings


def _is_validated(candidate: Candidate, iteration: int) -> bool:
    """Tell whether a candidate has been validated at this iteration or a later one."""
    validations = History.read(candidate.folder).of("validation")
    return any(validation["iter"] >= iteration for validation in validations)


def _lowest_loss(candidate: Candidate) -> float | None:
    """Return a candidate's lowest validation loss after any training, or None if it diverged."""
    history = History.read(candidate.folder)
    divergence, _, _ = replay(history)
    if divergence.findings:
        return None
    return min(each["loss"] for each in history.of("validation") if each["iter"] > 0)


def _outcome(until: int, loss: float | None) -> str:
    what = "it has diverged" if loss is None else f"lowest validation loss {loss:.4f}"
    return f"{what} after {count(until, 'iteration')}"
