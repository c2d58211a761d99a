"""Carry on in a fresh process, which no leak survives and which can relax the GPU's watchdog."""

import argparse
import logging
import os
import sys
from pathlib import Path

import mlx.core as mx

from mlxtune import events
from mlxtune.config import Config
from mlxtune.config.remembered import stored_config
from mlxtune.device.failures import RELAX_WATCHDOG
from mlxtune.device.retries import RetryPolicy
from mlxtune.errors import DoesNotFitError, OutOfMemoryError, WatchdogError
from mlxtune.training.trainer import train

log = logging.getLogger(__name__)

_RESTARTED_AT = "MLXTUNE_RESTARTED_AT"


def run(arguments: argparse.Namespace, config: Config) -> None:
    """The new process takes this one's place, so it keeps the terminal and the process id."""
    saved_at = previous = os.environ.pop(_RESTARTED_AT, None)
    if previous:
        config = config.model_copy(update={"resume": True, "overwrite": False})

    def note(event: events.Event) -> None:
        nonlocal saved_at
        if isinstance(event, events.Save) or (isinstance(event, events.Planned) and not saved_at):
            saved_at = str(event.iter)

    try:
        train(config, [note])
    except OutOfMemoryError as error:
        ranks = mx.distributed.init().size()
        environment = os.environ | ({_RESTARTED_AT: saved_at} if saved_at else {})
        if isinstance(error, WatchdogError) and RetryPolicy(ranks).can_restart:
            environment[RELAX_WATCHDOG] = "1"
            log.warning(
                "macOS's GPU watchdog keeps ending this run's work. Restarting with %s=1, which"
                " relaxes it. The screen may stutter until the run ends.",
                RELAX_WATCHDOG,
            )
        elif ranks > 1 or isinstance(error, DoesNotFitError) or _on_leak(config) != "restart":
            raise
        elif int(saved_at or 0) <= int(previous or 0):
            raise OutOfMemoryError(f"{error} Restarting did not help.") from None
        else:
            log.warning("%s Restarting in a fresh process.", error)
        os.execve(sys.executable, [sys.executable, *arguments.python_arguments], environment)


def _on_leak(config: Config) -> str:
    """A run that is resumed by its folder alone has the setting in there."""
    is_stored = config.resume and "on_leak" not in config.model_fields_set
    return ((is_stored and stored_config(Path(config.adapter_path))) or config).on_leak
