"""Save a run that is ending with an error, and say what can be done with it."""

import logging
from collections.abc import Callable
from contextlib import suppress

from mlxtune import events
from mlxtune.device import failures, meter
from mlxtune.errors import MlxtuneError, SilentRankError, TerminatedError, switch
from mlxtune.session.reference import Reference
from mlxtune.training.folder import RunFolder

log = logging.getLogger(__name__)


def rescue(
    error: BaseException,
    folder: RunFolder,
    done: int,
    save: Callable[[], object] | None,
    reference: Reference | None,
) -> None:
    """`save` is None if an update was left half done. May raise a truer error than `error`."""
    was_gone = folder.is_gone
    if was_gone and isinstance(error, MlxtuneError | OSError):
        error = error if isinstance(error, TerminatedError) else folder.gone_error()
    if was_gone and not folder.recreate():
        log.warning("The run could not be saved, since its folder cannot be made again.")
        raise error from None
    with suppress(MlxtuneError, MemoryError):
        folder.record(_stop_event(error, done))
    if save and folder.saved_at != done:
        try:
            with suppress(KeyboardInterrupt):  # It is on its way out already.
                # Clearing MLX's cache would wait for ever for the stream of a silent rank.
                if not isinstance(error, SilentRankError):
                    meter.recover()
                save()
        except Exception as failure:
            if folder.saved_at != done:
                log.warning("%s", failure)
    if folder.saved_at and reference and reference.is_lost:
        log.warning(
            "The adapter of iteration %d is saved, but its reference is gone, so %s cannot continue"
            " the run. Name the adapter in resume_adapter_file to train it further.",
            *(folder.saved_at, switch("resume")),
        )
    elif folder.saved_at:
        log.warning(
            "The run is saved at iteration %d. %s continues it.", folder.saved_at, switch("resume")
        )
    if was_gone:
        raise error from None


def _stop_event(error: BaseException, done: int) -> events.Stop:
    reason = str(error) if isinstance(error, MlxtuneError) else f"{error!r} was raised."
    if failure := failures.recognize(error):
        reason = f"MLX failed: {failure.what}. {failure.remedy}"
    reason = "Stopped by Ctrl-C." if isinstance(error, KeyboardInterrupt) else reason
    return events.Stop(done, reason, isinstance(error, KeyboardInterrupt | TerminatedError))
