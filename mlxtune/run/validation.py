"""Validate a run when that is due, keep its best adapter, and count towards early stopping."""

import hashlib
import math
from functools import partial

from mlxtune import events
from mlxtune.run.divergence import Divergence
from mlxtune.run.evaluate import conclude, score_share
from mlxtune.run.state import Run


def forget_losses_that_no_longer_compare(run: Run) -> None:
    """A run may be resumed with another validation set or `beta` than it had."""
    progress = run.progress
    beta = None if run.config.objective == "sft" else run.config.beta
    validation_set = _fingerprint(run) if run.data.valid else progress.validation_set
    change = None
    if progress.beta not in (None, beta):
        change, progress.divergence = "beta", Divergence()
    elif progress.validation_set not in (None, validation_set):
        change = "The validation set"
        progress.divergence.forget_validations()
    if change and progress.validated_at is not None:
        progress.validated_at = progress.best_loss = progress.best_iter = None
        progress.validated_updates, progress.validations_since_best = None, 0
        aside = run.folder.set_best_aside() if run.folder else None
        run.warn(
            f"{change} has changed, so the best loss and early stopping start again."
            + (f" The best adapter so far was moved to {aside}." if aside else "")
        )
    progress.validation_set, progress.beta = validation_set, beta


def validate_if_due(run: Run) -> None:
    config, progress, valid = run.config, run.progress, run.data.valid
    done = progress.done
    due = done % config.steps_per_eval == 0 or done == config.iters or progress.validated_at is None
    if not valid or not due or progress.validated_at == done:
        return
    with run.phase("validation", rare=True):
        share = run.guard.attempt(partial(score_share, run.worker, run.ranks, valid))
    with run.signals.held():
        updates = int(run.updater.optimizer.step)
        score = conclude(events.Validation, done, run.ranks.gather(share))
        outcome: dict[str, float] = {"validated_at": done, "validated_updates": updates}
        if score.loss < (math.inf if progress.best_loss is None else progress.best_loss):
            outcome |= {"best_loss": score.loss, "best_iter": done, "validations_since_best": 0}
            if run.folder:
                run.folder.save_best(run.updater.trained)
        elif updates > _updates_at_last_validation(run):  # Or else it could not have improved.
            outcome["validations_since_best"] = progress.validations_since_best + 1
        with run.phase("callback", rare=True):  # The device cannot fail from here to the event.
            vars(progress).update(outcome)  # At once, so that no exception leaves half of it.
            news = progress.divergence.note_validation(done, score.loss)
            run.emit(score)
            if news:
                run.warn(news)


def _updates_at_last_validation(run: Run) -> int:
    if run.progress.validated_updates is None:  # Checkpoints of formats 1 and 2 do not say.
        return (run.progress.validated_at or 0) // run.config.grad_accumulation_steps
    return run.progress.validated_updates


def _fingerprint(run: Run) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for batch in run.data.valid:
        for row in batch:
            digest.update(hashlib.blake2b(row.to_bytes()).digest())
    return digest.hexdigest()
