"""The training loop."""

import dataclasses
import logging
from contextlib import suppress
from functools import partial

from mlxtune import events, failures
from mlxtune.errors import MlxtuneError, TerminatedError
from mlxtune.memory import meter
from mlxtune.places import BEST_FOLDER
from mlxtune.run import checkpoint
from mlxtune.run.evaluate import conclude, score_share
from mlxtune.run.iteration import iterate
from mlxtune.run.state import Run

log = logging.getLogger(__name__)


def loop(run: Run) -> None:
    """Whatever ends the run early, it is saved first."""
    progress = run.progress
    progress.finished = False
    with run.signals:
        try:
            _checkpoint(run)
            run.guard.start(progress.done)
            _validate_if_due(run)
            while not _is_over(run):
                run.guard.clear_the_way(partial(_save, run))
                iterate(run)
                _validate_if_due(run)
                if progress.done % run.config.save_every == 0 and not _is_over(run):
                    _save(run)
                run.guard.observe(progress.done)
                _relay_alarms(run)
        except BaseException as error:
            _record_stop(run, error)
            _rescue(run)
            raise
        _finish(run)


def _validate_if_due(run: Run) -> None:
    config, progress, valid = run.config, run.progress, run.data.valid
    done = progress.done
    due = done % config.steps_per_eval == 0 or done == config.iters
    if not valid or not due or progress.validated_at == done:
        return
    with run.phase("validation", rare=True):
        share = run.guard.attempt(partial(score_share, run.worker, run.ranks, valid))
    with run.signals.held():
        score = conclude(events.Validation, done, run.ranks.gather(share))
        is_best = score.loss < (float("inf") if progress.best_loss is None else progress.best_loss)
        if is_best and run.folder:
            run.folder.save_best(run.updater.model)
        with run.phase("callback", rare=True):  # The device cannot fail from here to the event.
            if is_best:
                progress.best_loss, progress.best_iter = score.loss, done
            progress.validations_since_best = 0 if is_best else progress.validations_since_best + 1
            progress.validated_at = done
            run.emit(score)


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
    progress.finished = True
    _save(run)
    if progress.done < run.config.iters:
        log.warning("Stopped early: the validation loss no longer improves.")
    if run.folder and progress.best_iter not in (None, progress.done):
        best = run.folder.path / BEST_FOLDER
        log.info("The best adapter, of iteration %d, is in %s.", progress.best_iter, best)
    run.emit(events.End(progress.done))


def _rescue(run: Run) -> None:
    if run.is_whole and run.saved_at != run.progress.done:
        try:
            with suppress(KeyboardInterrupt):  # It is on its way out already.
                meter.recover()
                _save(run)
        except Exception as error:
            if run.saved_at != run.progress.done:
                log.warning("%s", error)
    if run.saved_at:
        log.warning("The run is saved at iteration %d. --resume continues it.", run.saved_at)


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
            path = run.folder.save(run.updater.model, numbered)
            _checkpoint(run)  # Last: until then a resumed run would write the rest again.
        run.report(events.Save(done, str(path)))


def _checkpoint(run: Run) -> None:
    if run.folder:
        if run.worker.reference:
            run.worker.reference.listen()
        data = run.data.train.fingerprint(run.progress.done)
        facts = run.facts | {"data": data, "plan": dataclasses.asdict(run.guard.home)}
        checkpoint.save(run.folder.checkpoint_path, run.updater, run.progress, facts)
        run.saved_at = run.progress.done
