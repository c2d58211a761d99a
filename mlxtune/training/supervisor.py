"""Keep a run from being lost: save it when it is stopped, and load it again when MLX fails."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mlxtune import events, notices
from mlxtune.config import Config
from mlxtune.device import failures, meter
from mlxtune.device.retries import RetryPolicy, stop_for
from mlxtune.errors import (
    InputError,
    MlxtuneError,
    SilentRankError,
    TerminatedError,
    as_option,
)
from mlxtune.session.process import Process
from mlxtune.session.progress import Progress
from mlxtune.session.ranks import Ranks
from mlxtune.training.folder import RunFolder
from mlxtune.training.reporter import Reporter
from mlxtune.training.run import Run
from mlxtune.training.setup import Job


class Supervisor:
    """Owns the `Run`, the signals and the count of failures. It loads the run as it is made.

    `config` and `progress` are those of the run that was loaded last. They stay readable while it
    is loaded again, and if that fails.
    """

    config: Config
    progress: Progress

    def __init__(
        self, job: Job, ranks: Ranks, folder: RunFolder | None, reporter: Reporter
    ) -> None:
        self.process = Process(ranks, RetryPolicy(ranks.size), reporter.emit)
        self._job = job
        self._folder = folder
        self._reporter = reporter
        self._run: Run | None = None
        self.with_reloads()

    @property
    def run(self) -> Run:
        if not self._run:
            raise _state_lost()
        return self._run

    def check_usable(self) -> None:
        """Raise unless the model is in the state that a whole iteration has left."""
        session = self.run.session
        if not session.is_intact:
            raise _state_lost()
        if not session.runner.engine.split.is_current():
            raise InputError(
                "What trains in the model has changed since this trainer was made, as when another"
                " trainer takes the model. Make a new trainer."
            )

    def with_reloads(self, work: Callable[[], None] | None = None) -> None:
        """Load the run and do the `work`. If the device fails, go on from the last checkpoint."""
        while failure := self._attempt(work):
            done = self._reporter.iters
            if self.process.ranks.size > 1:  # The others have gone on, and cannot be called back.
                raise stop_for(failure, done)
            self.process.retries.note(failure, done)
            notices.warn("reloading", f"Loading the run again, because {failure.what}.")
            self._run = None
            gc.collect()  # The old model has to go before it is loaded again.
            meter.recover()

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Save the run before anything ends it, a signal included."""
        session, signals = self.run.session, self.process.signals
        with signals:
            try:
                session.updater.start()
                yield
            except BaseException as error:
                signals.ignore()
                session.runner.set_dropout(False)
                if session.is_intact:
                    session.updater.restore_model()
                if self._folder and self._folder.is_open:
                    self._rescue(error, self._folder)
                raise

    def _attempt(self, work: Callable[[], None] | None) -> failures.Failure | None:
        """Load the run if need be, and do the `work`. Returns the device's failure, if any."""
        try:
            if not self._run:
                self._run = Run(self._job, self.process, self._folder, self._reporter)
                self.config = self._run.config
                self.progress = self._run.progress
            if work:
                work()
        except (RuntimeError, MemoryError) as error:
            if failure := failures.recognize(error):
                return failure
            raise
        finally:
            if self._run:
                self._run.pause()
        return None

    def _rescue(self, error: BaseException, folder: RunFolder) -> None:
        """Save the run, and say what can be done with it. May raise a truer error than `error`."""
        was_gone = folder.is_gone
        is_consequence = isinstance(error, MlxtuneError | OSError)
        if was_gone and is_consequence and not isinstance(error, TerminatedError):
            error = folder.gone_error()
        if was_gone and not folder.recreate():
            notices.warn(
                "not-saved", "The run could not be saved, since its folder cannot be made again."
            )
            raise error from None
        with suppress(MlxtuneError, MemoryError):
            folder.record(_stop_event(error, self.run.done))
        if self.run.session.is_intact and folder.saved_at != self.run.done:
            self._save_if_possible(error, folder)
        if folder.saved_at:
            self._say_how_to_go_on(folder.saved_at)
        if was_gone:
            raise error from None

    def _save_if_possible(self, error: BaseException, folder: RunFolder) -> None:
        try:
            with suppress(KeyboardInterrupt):  # It is on its way out already.
                # Clearing MLX's cache would wait for ever for the stream of a silent rank.
                if not isinstance(error, SilentRankError):
                    meter.recover()
                self.run.save()
        except Exception as failure:
            if folder.saved_at != self.run.done:
                notices.warn("not-saved", str(failure))

    def _say_how_to_go_on(self, saved_at: int) -> None:
        reference = self.run.session.runner.reference
        resume = as_option("resume")
        if reference and reference.is_lost:
            notices.warn(
                "saved",
                f"The adapter of iteration {saved_at} is saved, but its reference is gone, so"
                f" {resume} cannot continue the run. Name the adapter in resume_adapter_file to"
                " train it further.",
            )
        else:
            notices.warn(
                "saved", f"The run is saved at iteration {saved_at}. {resume} continues it."
            )


def _state_lost() -> MlxtuneError:
    return MlxtuneError(
        f"This trainer's state was lost in a failure. Make a new one with {as_option('resume')}"
        " to go on from the last save."
    )


def _stop_event(error: BaseException, done: int) -> events.Stop:
    if isinstance(error, KeyboardInterrupt):
        reason = "Stopped by Ctrl-C."
    elif failure := failures.recognize(error):
        reason = f"MLX failed: {failure.what}. {failure.remedy}"
    elif isinstance(error, MlxtuneError):
        reason = str(error)
    else:
        reason = f"{error!r} was raised."
    return events.Stop(done, reason, isinstance(error, KeyboardInterrupt | TerminatedError))
