"""Run a sweep's candidates with the trainer, and keep its standings so that it can be resumed."""

import argparse
import gc
import json
import logging
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxtune import events
from mlxtune.atomic import replacing, write_json
from mlxtune.commands.sweep import halving
from mlxtune.commands.sweep.grid import Candidate, candidates, validation_set_of_started
from mlxtune.config import ConfigSource, load_config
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
from mlxtune.training.trainer import Trainer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_STATE_FILE, _BEST_FILE = "sweep.json", "best.yaml"
_OF_SINGLE_RUNS = "settings-differ", "diverged", "cache-frozen-unused"
# These may change between the start of a sweep and its resumption.
_OF_THE_MACHINE = {"adapter_path", "memory_budget", "cache_limit", "on_leak", "wired_limit"}


def run(arguments: argparse.Namespace) -> None:
    sweep(arguments.config or {}, read_flags(arguments), arguments.grid)


def sweep(source: ConfigSource, flags: Mapping[str, Any], grid: Sequence[str]) -> None:
    with only_new_warnings(muted=_OF_SINGLE_RUNS):
        config = load_config(source, flags)
        home, entrants = Path(config.adapter_path), candidates(source, flags, grid)
        standings = _Standings(home / _STATE_FILE, entrants, config.overwrite)
        best = halving.winner(entrants, standings.loss_at)
    print(printable(f"\n{standings.as_text()}"))
    if not best:
        raise MlxtuneError("Every candidate failed or diverged. Try lower values of learning_rate.")
    settings = best.config.model_dump(
        mode="json", exclude_unset=True, exclude={"resume", "overwrite"}
    )
    with replacing(home / _BEST_FILE) as partial:
        partial.write_text("".join(f"{yaml_line(*each)}\n" for each in settings.items()), "utf-8")
    ran = [each.folder for each in entrants if (each.folder / metrics.FILE).exists()]
    page = write_comparison(ran, home / COMPARISON_FILE)
    print(printable(f"\nThe winner is {best.name}. Its config is {home / _BEST_FILE}."))
    log.info("All runs are compared in %s.", page)
    log.info("Judge the winner: mlxtune eval %s", shlex.quote(str(best.folder)))


class _Standings:
    """Each candidate's lowest validation loss at the ends of its rounds, or why it has none."""

    def __init__(self, path: Path, entrants: Sequence[Candidate], overwrite: bool) -> None:
        self._path, self._entrants = path, entrants
        self._definition = [
            each.config.model_dump(mode="json", exclude_defaults=True, exclude=_OF_THE_MACHINE)
            for each in entrants
        ]
        self._losses: dict[str, dict[str, float]] = {}
        self._failures: dict[str, str] = {}  # Not stored, since a full disk may be mended.
        self._started: list[str] = []
        if path.exists() and not overwrite:
            self._resume()

    def loss_at(self, candidate: Candidate, share: float) -> float:
        """Train the candidate up to this share of its run, unless it has come so far already."""
        at_once = candidate.config.grad_accumulation_steps
        until = min(candidate.iters, at_once * math.ceil(share * candidate.iters / at_once))
        losses = self._losses.setdefault(candidate.name, {})
        if str(until) not in losses:
            try:
                losses[str(until)] = self._trained(candidate, until)
            except (InputError, TerminatedError):
                raise
            except MlxtuneError as error:
                self._failures[candidate.name] = first_line(error)
                log.warning("%s is dropped. %s", candidate.name, error)
                return math.inf
            self._store()
        loss = losses[str(until)]
        print(printable(f"{candidate.name}: {_outcome(until, loss)}"), flush=True)
        return math.inf if loss is None else loss

    def as_text(self) -> str:
        lines = [["Candidate", "Iterations", "Lowest validation loss"]]
        for each in self._entrants:
            until, loss = next(reversed(self._losses.get(each.name, {}).items()), ("0", None))
            result = "diverged" if loss is None else f"{loss:.4f}"
            lines.append(
                [each.name, f"{until} of {each.iters}", self._failures.get(each.name, result)]
            )
        return table(lines)

    def _trained(self, candidate: Candidate, until: int) -> Any:
        """Its lowest validation loss since the start, or None if it has diverged."""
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
                if trainer.iter < until or not _validations(candidate, until):
                    trainer.fit()
        finally:
            trainer = None  # type: ignore[assignment]
            gc.collect()  # The model has to go before the next one loads.
            mx.clear_cache()
        history = History.read(candidate.folder)
        losses = [each["loss"] for each in history.of("validation") if each["iter"]]
        return None if replay(history)[0].findings else min(losses)

    def _resume(self) -> None:
        again = "To start again, pass --overwrite, or choose another adapter_path."
        try:
            state = json.loads(self._path.read_bytes())
            if state["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{self._path} was written by a newer mlxtune. Upgrade to read it."
                )
            is_same = [*map(_comparable, state["candidates"])] == [
                *map(_comparable, self._definition)
            ]
            self._losses, self._started = dict(state["losses"]), list(state["started"])
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{self._path} is damaged: {first_line(error)}. {again}") from None
        if not is_same:
            raise InputError(f"{self._path.parent} holds a sweep with other settings. {again}")
        try:
            self._check_inputs()
        except InputError as error:
            raise InputError(f"Cannot resume {self._path.parent}. {error} {again}") from None
        log.warning("Resuming the sweep in %s. %s", self._path.parent, again)

    def _check_inputs(self) -> None:
        """The stored losses compare with new ones only on the same model and rows."""
        validation_sets = set()
        for each in self._entrants:
            if self._can_resume(each):
                validation_sets.add(validation_set_of_started(each))
            elif each.name in self._started:  # Its checkpoint has been deleted.
                starts = History.read(each.folder).of("start") if each.folder.is_dir() else []
                validation_sets |= {start["validation_set"] for start in starts[-1:]}
                validation_sets.add(each.validation_set)
            else:
                validation_sets.add(each.validation_set)
        if len(validation_sets) > 1:
            raise InputError("Its candidates would no longer be validated on the same tokens.")

    def _can_resume(self, candidate: Candidate) -> bool:
        return candidate.name in self._started and (candidate.folder / checkpoint.FILE).exists()

    def _store(self) -> None:
        state = {"candidates": self._definition, "started": self._started, "losses": self._losses}
        write_json(self._path, {"format_version": FORMAT_VERSION, **state})


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases stored two values in another way. A candidate's own run checks those."""
    settings = {k: v for k, v in settings.items() if (k, v) != ("mask_prompt", False)}
    if settings.get("optimizer") == "adamw_torch":
        settings["optimizer"] = "adamw"
    return settings


def _validations(candidate: Candidate, at: int) -> list[dict[str, Any]]:
    return [each for each in History.read(candidate.folder).of("validation") if each["iter"] >= at]


def _outcome(until: int, loss: float | None) -> str:
    what = "it has diverged" if loss is None else f"lowest validation loss {loss:.4f}"
    return f"{what} after {count(until, 'iteration')}"
