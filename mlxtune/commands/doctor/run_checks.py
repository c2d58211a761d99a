"""Checks that make real, short runs: the plan, the alarm and a resume."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxtune import events
from mlxtune.commands.doctor import specimen
from mlxtune.commands.doctor.device_checks import Finding, largest_error
from mlxtune.model.adapter_files import WEIGHTS_FILE, StoredWeights
from mlxtune.text import size
from mlxtune.training.trainer import train

_PLAN_ERROR = 0.1  # The plan's margin is an eighth.
_RESUME_ERROR = 1e-3  # A GPU may add in another order each time.
HEALTHY_ITERS = 200
_LEAKING_ITERS = 30


class _InterruptedError(Exception):
    """Ends a run as a failing callback would."""


class RunChecks:
    """Each public method is a check, which trains a small model in the folder `scratch`."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        specimen.save(scratch / "model", specimen.base_model())

    def plan(self) -> Finding:
        """Compare a step's predicted and real peak, above what is live between steps."""
        errors = []
        comparisons = []
        for recompute in (False, True):
            settings = {"grad_checkpoint": recompute, "tile_tokens": 256, "iters": 3}
            seen = self._train(specimen.records(2, shortest=512, longest=512), settings)
            planned = next(event for event in seen if isinstance(event, events.Planned))
            steps = [event for event in seen if isinstance(event, events.Step)]
            peak = max(step.peak_bytes for step in steps)
            live = steps[-1].active_bytes
            errors.append(abs(planned.peak_bytes - peak) / (peak - live))
            comparisons.append(f"{size(planned.peak_bytes - live)} for {size(peak - live)}")
        kept, recomputed = comparisons
        detail = f"It predicted {kept} when keeping activations, and {recomputed} when recomputing."
        return Finding(max(errors) <= _PLAN_ERROR, detail)

    def quiet_alarm(self) -> Finding:
        """Check that a healthy run raises no alarm, even with one very long row."""
        rows = specimen.records(60, shortest=10, longest=60)
        rows += specimen.records(1, shortest=400, longest=400)
        settings = {"steps_per_eval": 17, "save_every": 50, "grad_accumulation_steps": 3}
        seen = self._train(rows, settings | {"iters": HEALTHY_ITERS}, valid=rows[:4])
        alarms = _leaks(seen)
        if alarms:
            return Finding(False, f"A healthy run raised an alarm: {alarms[0].message}")
        return Finding(True, f"{HEALTHY_ITERS} healthy iterations raised none.")

    def loud_alarm(self) -> Finding:
        """Check that a leak raises an alarm, which names its size and its holder."""
        kept = []

        def leak(event: events.Event) -> None:
            if isinstance(event, events.Step):
                kept.append(mx.ones(10**6, mx.uint8))
                mx.eval(kept[-1])

        rows = specimen.records(8, shortest=10, longest=40)
        seen = self._train(rows, {"iters": _LEAKING_ITERS}, [leak])
        for alarm in _leaks(seen):
            is_named = alarm.cause == "arrays" and (alarm.holder or "").startswith("kept")
            if is_named and 0.8e6 < alarm.bytes_per_iter < 1.2e6:
                return Finding(True, f"A leak of 1 MB a step was named at iteration {alarm.iter}.")
        return Finding(
            False, f"A leak of 1 MB a step was not named in {_LEAKING_ITERS} iterations."
        )

    def resume(self) -> Finding:
        """Check that an interrupted run ends with the same adapter as an uninterrupted one."""

        def interrupt(event: events.Event) -> None:
            if isinstance(event, events.Step) and event.iter == 5:
                raise _InterruptedError

        rows = specimen.records(8, shortest=10, longest=40)
        settings = {"iters": 10, "grad_accumulation_steps": 2, "lora_parameters": {"dropout": 0.1}}
        whole_run = self._scratch / "whole"
        resumed_run = self._scratch / "resumed"
        self._train(rows, settings | {"adapter_path": str(whole_run)})
        with suppress(_InterruptedError):
            self._train(rows, settings | {"adapter_path": str(resumed_run)}, [interrupt])
        self._train(rows, settings | {"adapter_path": str(resumed_run), "resume": True})
        whole = StoredWeights.open(whole_run / WEIGHTS_FILE).tensors
        resumed = StoredWeights.open(resumed_run / WEIGHTS_FILE).tensors
        error = largest_error(resumed, whole)
        detail = f"The adapter differs from that of an uninterrupted run by {error:.1g}."
        return Finding(error <= _RESUME_ERROR, detail)

    def _train(
        self,
        rows: list[Any],
        settings: dict[str, Any],
        callbacks: Sequence[events.Callback] = (),
        valid: list[Any] | None = None,
    ) -> list[events.Event]:
        """Train the small model, and return the run's events."""
        seen: list[events.Event] = []
        config = {"model": str(self._scratch / "model"), "batch_size": 2, "learning_rate": 1e-3}
        config |= {"adapter_path": tempfile.mkdtemp(dir=self._scratch)} | settings
        train(config, [seen.append, *callbacks], train_data=rows, valid_data=valid, quiet=True)
        return seen


def _leaks(seen: list[events.Event]) -> list[events.Alarm]:
    return [event for event in seen if isinstance(event, events.Alarm) and event.cause != "system"]
