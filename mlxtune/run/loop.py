"""The training loop."""

import dataclasses
import logging
from contextlib import suppress
from functools import partial

from mlxtune import events, failures
from mlxtune.errors import MlxtuneError, SilentRankError, TerminatedError
from mlxtune.memory import meter
from mlxtune.places import BEST_FOLDER
from mlxtune.run import checkpoint
from mlxtune.run.folder import RunFolder
from mlxtune.run.iteration import iterate
from mlxtune.run.state import Run
from mlxtune.run.validation import forget_losses_that_no_longer_compare, validate_if_due

log = logging.getLogger(__name__)


def loop(run: Run) -> None:
    """Whatever ends the run early, it is saved first."""
    progress = run.progress
    _begin(run)
    with run.signals:
        try:
            _checkpoint(run)
            run.guard.start(progress.done)
            validate_if_due(run)
            while not _is_over(run):
                run.guard.clear_the_way(partial(_save, run))
                iterate(run)
                validate_if_due(run)
                if progress.done % run.config.save_every == 0 and not _is_over(run):
                    _save(run)
                run.guard.observe(progress.done)
                _relay_alarms(run)
            progress.finished = True
            _save(run)
        except BaseException as error:
            run.signals.ignore()
            if run.folder and run.folder.is_gone:
                raise _stop_without_folder(run, run.folder, error) from None
            _record_stop(run, error)
            _rescue(run, error)
            raise
        _finish(run)


def _begin(run: Run) -> None:
    config, progress = run.config, run.progress
    progress.finished = False
    run.updater.start()
    forget_losses_that_no_longer_compare(run)
    run.emit(
        events.Start(
            progress.done,
            config.iters,
            config.model,
            sum(tensor.size for tensor in run.updater.trained.values()),
            ranks=run.ranks.size,
            validation_set=progress.validation_set,
            beta=progress.beta,
        )
    )


def _relay_alarms(run: Run) -> None:
    for rank, fields in run.ranks.take("alarm"):
        fields["message"] = f"On rank {rank}: {fields['message']}"
        kind = events.Alarm if fields.pop("event") == "alarm" else events.AllClear
        run.report(kind(**fields))


def _is_over(run: Run) -> bool:
    patience, progress = run.config.early_stopping_patience or float("inf"), run.progress
    return progress.done >= run.config.iters or progress.validations_since_best >= patience


def _finish(run: Run) -> None:
    progress = run.progress
    if progress.done < run.config.iters:
        log.warning("Stopped early: the validation loss no longer improves.")
    if progress.divergence.findings:
        run.warn("The run has diverged, so its last adapter is probably of no use.")
    if run.folder and progress.best_iter not in (None, progress.done):
        best = run.folder.path / BEST_FOLDER
        log.info("The best adapter, of iteration %d, is in %s.", progress.best_iter, best)
    run.emit(events.End(progress.done))


def _rescue(run: Run, cause: BaseException) -> None:
    if not (folder := run.folder):
        return
    if not folder.checkpoint_path.exists():
        run.saved_at = 0
    if run.is_whole and run.saved_at != run.progress.done:
        try:
            with suppress(KeyboardInterrupt):  # It is on its way out already.
                # Clearing MLX's cache would wait for ever for the stream of a silent rank.
                if not isinstance(cause, SilentRankError):
                    meter.recover()
                _save(run)
        except Exception as error:
            if run.saved_at != run.progress.done:
                log.warning("%s", error)
    if run.saved_at and run.worker.reference and run.worker.reference.is_lost:
        log.warning(
            "The adapter of iteration %d is saved, but DPO's reference is gone, so --resume cannot"
            " continue the run. Name the adapter in resume_adapter_file to train it further.",
            run.saved_at,
        )
    elif run.saved_at:
        log.warning("The run is saved at iteration %d. --resume continues it.", run.saved_at)


def _stop_without_folder(run: Run, folder: RunFolder, error: BaseException) -> BaseException:
    """Save what is in memory in a new folder, if there can be one. Returns the error to raise."""
    if isinstance(error, MlxtuneError | OSError) and not isinstance(error, TerminatedError):
        error = folder.gone_error()
    if folder.recreate():
        log.warning("%s was made again, without its earlier saves and metrics.", folder.path)
        _record_stop(run, error)
        _rescue(run, error)
    else:
        log.warning("The run could not be saved, since its folder cannot be made again.")
    return error


def _record_stop(run: Run, error: BaseException) -> None:
    """For the report. A program learns of it from the exception."""
    interrupted = isinstance(error, KeyboardInterrupt | TerminatedError)
    reason = str(error) if isinstance(error, MlxtuneError) else f"{error!r} was raised."
    if failure := failures.recognize(error):
        reason = f"MLX failed: {failure.what}. {failure.remedy}"
    reason = "Stopped by Ctrl-C." if isinstance(error, KeyboardInterrupt) else reason
    if run.folder:
        with suppress(MlxtuneError, MemoryError):
            run.folder.record(events.Stop(run.progress.done, reason, interrupted))


def _save(run: Run) -> None:
    if not run.folder:
        return
    done = run.progress.done
    with run.signals.held():
        with run.phase("save", rare=True):
            numbered = done if done % run.config.save_every == 0 else None
            path = run.folder.save(run.updater.trained, numbered)
            _checkpoint(run)  # Last: until then a resumed run would write the rest again.
        run.report(events.Save(done, str(path)))


def _checkpoint(run: Run) -> None:
    if run.folder:
        run.folder.check()
        if run.worker.reference:
            run.worker.reference.listen()
        data = run.data.train.fingerprint(run.progress.done)
        facts = run.facts | {"data": data, "plan": dataclasses.asdict(run.guard.home)}
        checkpoint.save(run.folder.checkpoint_path, run.updater, run.progress, facts)
        run.saved_at = run.progress.done
