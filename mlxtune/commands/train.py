"""`mlxtune lora`, or `mlxtune train`: train or test an adapter.

After some failures the run carries on in a fresh process, which no leak survives and which can
relax the GPU's watchdog.
"""

import argparse
import os
import sys
from pathlib import Path

import mlx.core as mx

from mlxtune import events, notices
from mlxtune.config import Config
from mlxtune.config.remembered import stored_config
from mlxtune.device.failures import RELAX_WATCHDOG
from mlxtune.device.retries import RetryPolicy
from mlxtune.errors import DoesNotFitError, OutOfMemoryError, WatchdogError
from mlxtune.training.trainer import train

_RESTARTED_AT = "MLXTUNE_RESTARTED_AT"


def run(arguments: argparse.Namespace, config: Config) -> None:
    """Train, and restart if that can help.

    The new process takes this one's place, so it keeps the terminal and the process id.
    """
    restarted_at = os.environ.pop(_RESTARTED_AT, None)
    if restarted_at:
        config = config.model_copy(update={"resume": True, "overwrite": False})
    saved_at = restarted_at

    def note_saves(event: events.Event) -> None:
        nonlocal saved_at
        if isinstance(event, events.Save) or (isinstance(event, events.Planned) and not saved_at):
            saved_at = str(event.iter)

    try:
        train(config, [note_saves])
    except OutOfMemoryError as error:
        ranks = mx.distributed.init().size()
        environment = dict(os.environ)
        if saved_at:
            environment[_RESTARTED_AT] = saved_at
        if isinstance(error, WatchdogError) and RetryPolicy(ranks).can_restart:
            environment[RELAX_WATCHDOG] = "1"
            notices.warn(
                "restarting",
                "macOS's GPU watchdog keeps ending this run's work. Restarting with"
                f" {RELAX_WATCHDOG}=1, which relaxes it. The screen may stutter until the run"
                " ends.",
            )
        elif ranks > 1 or isinstance(error, DoesNotFitError) or _on_leak(config) != "restart":
            raise
        elif int(saved_at or 0) <= int(restarted_at or 0):
            raise OutOfMemoryError(f"{error} Restarting did not help.") from None
        else:
            notices.warn("restarting", f"{error} Restarting in a fresh process.")
        os.execve(sys.executable, [sys.executable, *arguments.python_arguments], environment)


def _on_leak(config: Config) -> str:
    """Return the setting `on_leak`, which a resumed run may have only in its folder."""
    if config.resume and "on_leak" not in config.model_fields_set:
        stored = stored_config(Path(config.adapter_path))
        if stored:
            return stored.on_leak
    return config.on_leak
