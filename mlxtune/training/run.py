"""What surrounds the updates of a run: starting it, validating, reporting and saving."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mlxtune import events
from mlxtune.agents.play import play
from mlxtune.data.batch_reader import BatchReader
from mlxtune.errors import InputError
from mlxtune.generation.sampler import Sampling
from mlxtune.rl.groups import rows_of
from mlxtune.rl.own_episodes import own_groups
from mlxtune.rl.rollouts import Rollouts, batch_source_for, data_fingerprint
from mlxtune.rows import fingerprint
from mlxtune.session.batch_source import TrainingBatch
from mlxtune.session.process import Process
from mlxtune.training.folder import RunFolder
from mlxtune.training.pace import Pace
from mlxtune.training.reporter import Outcome, Reporter, step_events
from mlxtune.training.samples import answer_cases, sample_cases
from mlxtune.training.scoring import mean_loss
from mlxtune.training.setup import Job, training_session


class Run:
    """A session with the progress that it has made. Loading a run again makes a new one.

    Only the first rank of a run that trains has a `folder`.
    """

    def __init__(
        self, job: Job, process: Process, folder: RunFolder | None, reporter: Reporter
    ) -> None:
        self.session, self.progress = training_session(job, process, folder)
        self.config = self.session.config
        self.folder = folder
        self.reader = BatchReader(self.session.data.encoder, self.config.features)
        self.source = batch_source_for(self.session, self.progress, job.rewards, job.environments)
        self._environments = job.environments
        self.has_started = False
        self._model_name = job.source.name
        self._reporter = reporter
        self._signals = process.signals
        self._cases = sample_cases(self.config, self.session.data, self.reader) if folder else []
        self._joins_batches = any(process.ranks.gather(self.session.guard.joins_batches))
        self._pace: Pace | None = None

    @property
    def done(self) -> int:
        return self.progress.done

    @property
    def has_stopped_improving(self) -> bool:
        patience = self.config.early_stopping_patience
        if not patience:
            return False
        return self.progress.validations_since_best >= patience

    def open(self) -> None:
        """Begin to use the folder. Until this is called, nothing is written."""
        if self.folder:
            self.folder.open()
        if reference := self.session.runner.reference:
            reference.start()

    def start(self, has_an_end: bool) -> None:
        """Begin or resume. Only a run that `has_an_end` can be left unfinished."""
        session, progress, valid = self.session, self.progress, self.session.data.valid
        self.open()
        self.has_started = True
        progress.finished = not has_an_end
        if self.folder:
            self.folder.rewind(progress)
        validation_set = valid.fingerprint() if valid else None
        change = progress.measure_with(validation_set, session.objective.settings)
        start = events.Start(
            self.done,
            iters=self.config.iters,
            model=self._model_name,
            trainable_parameters=sum(tensor.size for tensor in session.updater.trained.values()),
            ranks=session.process.ranks.size,
            validation_set=progress.validation_set,
            objective_settings=progress.objective_settings,
            objective=session.objective.name,
            preferred_adapter=self.config.preferred_adapter,
        )
        self._reporter.start(progress, change, start)
        self._write_checkpoint()
        self._pace = None
        if has_an_end and self.folder and session.objective.completions_per_prompt:
            self._pace = Pace(self.config, session.guard.longest_step_seconds)
        session.runner.set_mode(training=True)  # The guard may plan again.
        session.guard.start(self.done)
        self.validate_if_due()

    def finish(self) -> None:
        """Validate for the last time, and save the run as finished."""
        self.validate_if_due(is_the_end=True)
        self.progress.finished = True
        self.save()

    def pause(self) -> None:
        """End what goes on in the background of training."""
        if self.has_started:
            self.has_started = False
            self.session.guard.detector.close()
            self.session.data.report_streams()
            self.session.runner.set_mode(training=False)

    def next_batches(self) -> list[TrainingBatch]:
        """Return one batch, or all of an update's if they share a prefix or streamed weights."""
        config = self.config
        count = 1
        if self._joins_batches:
            periods = config.grad_accumulation_steps, config.save_every, config.steps_per_eval
            until_due = min(period - self.done % period for period in periods)
            count = min(config.iters - self.done, until_due)
        started = time.perf_counter()
        batches = self.source.next_batches(self.done, count)
        if self._pace:
            self._pace.note_sampling(time.perf_counter() - started)
        return batches

    def batch_of(self, given: Sequence[Any], rewards: Any) -> Callable[[], TrainingBatch]:
        """Check what a program has passed to `step`, and return the function that batches it."""
        ranks = self.session.process.ranks
        if rewards is None:
            rows = self.reader.rows(given)
            ranks.check_agree({"the rows of a step": fingerprint(rows)})
            return partial(self.source.given, rows, self.done)
        if not self.config.method.has_rewards or not isinstance(self.source, Rollouts):
            raise InputError("rewards are passed, so set objective: grpo in the config.")
        groups = own_groups(given, rewards, self.config.num_generations, self.reader)
        ranks.check_agree(
            {
                "the episodes of a step": fingerprint(rows_of(groups)),
                "their rewards": str([group.scores.tolist() for group in groups]),
            }
        )
        return partial(self.source.given_episodes, groups)

    def record(self, batches: Sequence[TrainingBatch], outcome: Outcome) -> events.Step:
        """Count these batches as done, and report a step for each. Returns the last."""
        progress = self.progress
        skipped = outcome.update.skipped if outcome.update else ()
        if skipped:
            progress.skips_in_a_row += 1
        elif outcome.update:
            progress.skips_in_a_row = 0
        with self.session.phase("callback"):
            reading = self.session.confirm()
            progress.done += len(batches)
            steps = step_events(self.done, batches, outcome, reading)
            self._reporter.steps(progress, steps, batches, skipped)
            if self._pace:
                self._pace.note_steps(steps)
        return steps[-1]

    def validate_if_due(self, is_the_end: bool = False) -> None:
        """Validate and answer the `sample_prompts`, if it is time for that."""
        progress = self.progress
        every = self.config.steps_per_eval
        end = self.done if is_the_end else self.config.iters
        if self.session.data.valid and progress.is_due(progress.validated_at, every, end):
            self._validate()
        if self._cases and progress.is_due(progress.sampled_at, every, end):
            self._answer_samples()

    def test(self) -> None:
        """Score the test set, and report its loss."""
        self._reporter.emit(mean_loss(events.Test, self.done, self.session.data.test, self.source))

    def save(self) -> None:
        """Write the adapter and a checkpoint."""
        if not self.folder:
            return
        with self._signals.held():
            with self.session.phase("save", rare=True):
                numbered = self.done if self.done % self.config.save_every == 0 else None
                path = self.folder.save(self.session.updater.trained, numbered)
                self._write_checkpoint()  # Last: until then a resumed run writes the rest again.
            self._report(events.Save(self.done, str(path)))

    def watch_memory(self) -> None:
        """Look for leaks, and report the alarms that other ranks have raised."""
        self.session.guard.observe(self.done)
        for alarm in self._reporter.alarms_of_other_ranks():
            self._report(alarm)

    def _validate(self) -> None:
        session, progress = self.session, self.progress
        with session.phase("validation", rare=True):
            score = mean_loss(events.Validation, self.done, session.data.valid, self.source)
        if self._pace:
            self._pace.validation_seconds = score.seconds
        with self._signals.held():
            updates = session.updater.updates
            if self.folder and progress.is_best(score.loss):
                self.folder.save_best(session.updater.trained)
            with session.phase("callback", rare=True):  # The device cannot fail from here on.
                progress.note_validation(score.loss, updates)
                self._reporter.validation(progress, score)

    def _answer_samples(self) -> None:
        greedy = Sampling(self.config.sample_max_tokens, temperature=0, top_p=1, top_k=0, seed=0)
        with self.session.phase("validation", rare=True):
            generate = partial(play, self.session, sampling=greedy, environments=self._environments)
            answers = answer_cases(self._cases, self.done, generate)
        with self._signals.held():
            self.progress.sampled_at = self.done
            self._report(*answers)

    def _write_checkpoint(self) -> None:
        if not self.folder:
            return
        session = self.session
        self.folder.check()
        if session.runner.reference:
            session.runner.reference.listen()
        self.folder.save_checkpoint(
            session.updater,
            self.progress,
            data=data_fingerprint(self.config, session.data, self.done),
            choices=session.choices(),
        )

    def _report(self, *news: events.Event) -> None:
        with self.session.phase("callback", rare=True):
            self._reporter.emit(*news)
