"""The trainer: batch, gradient, update, validate, save, watch."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune import events
from mlxtune.config import ConfigSource, load_config
from mlxtune.data.given import BatchReader
from mlxtune.data.order import Evaluation
from mlxtune.data.read.python_rows import as_sequence, given_sets
from mlxtune.device import failures, meter, system
from mlxtune.device.retries import RetryPolicy, explained, stop_for
from mlxtune.device.signals import Signals
from mlxtune.engine.seeds import derive_seed
from mlxtune.engine.trees import Arrays
from mlxtune.errors import InputError, MlxtuneError, switch
from mlxtune.generation.sampler import Sample, Sampling
from mlxtune.model.loading import warn_of_limits
from mlxtune.objectives import Objective
from mlxtune.output.terminal import notices, silence
from mlxtune.rl.rollouts import batches_for
from mlxtune.rows import Row, fingerprint
from mlxtune.session import build, inference
from mlxtune.session.batch_source import TrainingBatch
from mlxtune.session.cache_filling import fill, report_cache
from mlxtune.session.loss_runner import Metrics
from mlxtune.session.optimizer import has_run_out
from mlxtune.session.ranks import Ranks
from mlxtune.training.folder import RunFolder
from mlxtune.training.next_commands import NextCommands
from mlxtune.training.reporter import Reporter, Result, step_events
from mlxtune.training.samples import answered, sample_cases
from mlxtune.training.scoring import evaluate
from mlxtune.training.supervisor import rescue

log = logging.getLogger(__name__)

_DEFAULT_DATA: Sequence[Any] = range(0)  # How `train` asks for the data that the config implies.

Rows = Sequence[Any] | Iterable[Any]
"""A list, a generator, a DataFrame, a dictionary of columns, or a set of `datasets`."""


def train(
    config: ConfigSource,
    callbacks: Iterable[events.Callback] = (),
    *,
    train_data: Rows | None = None,
    valid_data: Rows | None = None,
    quiet: bool = False,
    model: nn.Module | None = None,
    tokenizer: Any = None,
    objective: Objective | None = None,
    rewards: Sequence[Callable[..., Any]] | None = None,
) -> Result:
    """Do what `mlxtune lora` does: make a `Trainer` with these arguments, and `fit` it."""
    return Trainer(
        config,
        model,
        tokenizer,
        objective=objective,
        rewards=rewards,
        callbacks=callbacks,
        train_data=_DEFAULT_DATA if train_data is None else train_data,
        valid_data=valid_data,
        quiet=quiet,
    ).fit()


class Trainer:
    """A model with its adapters, optimizer and memory plan, and the folder that it saves to.

    `fit` trains on the data. A loop of one's own calls `step`, and needs no data.

    Args:
        config: The path of a YAML file, a mapping or a `Config`.
        model: A loaded mlx-lm model, which then trains in place of the one that the config names.
        tokenizer: Its tokenizer.
        objective: An `Objective` of one's own, in place of the one that the config names.
        rewards: Functions in TRL's form, for `objective: grpo`, in place of the config's `rewards`.
        callbacks: Each is called with every event, as it happens.
        train_data: Records such as `{"text": ...}` or `Example`s, in place of the config's `data`.
        valid_data: The same for validation.
        quiet: Print nothing. Notices still go to the `mlxtune` logger.

    Raises:
        InputError: A setting, a row, the model or an adapter is wrong.
        OutOfMemoryError: The run cannot fit, or it was saved and stopped for lack of memory.
        MlxtuneError: The run could not go on for another reason.
    """

    def __init__(
        self,
        config: ConfigSource,
        model: nn.Module | None = None,
        tokenizer: Any = None,
        *,
        objective: Objective | None = None,
        rewards: Sequence[Callable[..., Any]] | None = None,
        callbacks: Iterable[events.Callback] = (),
        train_data: Rows | None = None,
        valid_data: Rows | None = None,
        quiet: bool = False,
    ) -> None:
        self._notices = silence if quiet else notices
        needs_data = train_data is _DEFAULT_DATA
        train_data = None if needs_data else train_data
        self._call: str | None = None  # The name of `fit` or `step`, while one of them runs.
        self._is_loaded = self._has_started = self._wants_to_stop = False
        self._signals, self._samplings = Signals(), 0
        with self._notices():
            config = load_config(config)
            self._ranks = ranks = Ranks(config.rank_timeout)
            with ranks.together():
                config = build.resolve(config, ranks, train_data is not None, needs_data)
                self._given = given_sets(train_data, valid_data, config)
                self._objective = build.choose_objective(objective, config)
                self._rewards = build.find_rewards(rewards, config)
                self._folder = RunFolder(config) if config.trains and ranks.leads else None
                with self._folder.in_use(release_on_error=True) if self._folder else nullcontext():
                    self.config, self._source = build.find_model(config, model, tokenizer)
                    from_python = objective is not None or any(
                        rows is not None for rows in self._given.values()
                    )
                    commands = NextCommands(self.config, needs_python=from_python)
                    self._reporter = Reporter(
                        self.config,
                        self._objective.name,
                        ranks,
                        self._folder,
                        callbacks,
                        quiet,
                        commands,
                    )
                    self._retries = RetryPolicy(ranks.size)
                    self._recovering(lambda: None)
                    if self.config.trains and ranks.leads and not self.iter:
                        warn_of_limits(self.model, self.config)

    @property
    def model(self) -> nn.Module:
        """The model as it stands, with its adapters."""
        return self._policy.engine.model

    @property
    def tokenizer(self) -> Any:
        return self._data.encoder.tokenizer

    @property
    def iter(self) -> int:
        """How many iterations are done, those before a resume included."""
        return self._progress.done

    def fit(self) -> Result:
        """Train until the config's `iters` are done, and score the test set if it asks for that."""
        if self.config.trains and not self._data.train.feeds:
            raise InputError("There is no data to fit. Name it in data, or pass train_data.")
        with self._working("fit"), self._folder or nullcontext(), self._reporter, system.awake():
            self._recovering(self._fit)
            return self._reporter.result()

    def step(self, rows: Rows) -> events.Step:
        """Train on one batch, and then validate, save and watch memory as `fit` would.

        Each row is a record as in a data file, an `Example`, or a pair of those. With several
        ranks, each passes the same rows.
        """
        self._check_trains("step")
        with self._working("step"):
            batch = self._reader.rows(as_sequence(rows, "rows"))
            self._ranks.check_agree({"the rows of a step": fingerprint(batch)})
            with explained(self.iter), self._guard.limits(), self._saved_on_error():
                if not self._has_started:
                    self._start()
                self._check_has_a_rate()
                return self._iterate(lambda: [self._batches.given(batch, self.iter)])

    def logprobs(self, rows: Rows, *, adapter: bool = True) -> list[mx.array]:
        """For each example, the log-probability of each token whose weight is not 0, and else 0.

        Rows are as for `step`, or lists of token ids. Without the `adapter`, the base model scores.
        """
        with self._between_steps():
            rows = as_sequence(rows, "rows")
            return inference.logprobs(rows, adapter, self._reader, self._policy, self._guard)

    def generate(
        self,
        prompts: Rows,
        *,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
    ) -> list[Sample]:
        """Sample an answer to each prompt, as many at once as the memory budget allows.

        A prompt is a text, a list of messages, a record that has a prompt, or token ids. A
        temperature of 0 takes the likeliest token. Without a `seed`, each call draws anew.
        """
        if seed is None:
            self._samplings += 1
            seed = derive_seed(self.config.seed, self.iter, 2, self._samplings)
        sampling = Sampling(max_tokens, temperature, top_p, top_k, seed)
        with self._between_steps():
            tokens = self._reader.prompts(as_sequence(prompts, "prompts"))
            encoder = self._data.encoder
            return inference.generate(tokens, sampling, encoder, self._policy, self._guard)

    def save(self, path: str | Path | None = None) -> Path:
        """Save the adapter, a checkpoint and the report, or with a `path`, only the adapter.

        Returns the folder, which mlx-lm loads as `adapter_path`. Only rank 0 writes.
        """
        self._check_trains("save")
        with self._between_steps():
            self._updater.start()
            if not self._call:
                self._apply_last_gradients()
            if path is None:
                self._open()
                self._save()
                if self._folder:
                    self._folder.request_report()
            elif self._folder:
                self._folder.save_copy(self._updater.trained, Path(path).expanduser())
        return Path(self.config.adapter_path if path is None else path).expanduser()

    def log(self, **metrics: float) -> None:
        """Record figures of one's own, for the terminal, trackers, history and report."""
        with self._notices():
            event = events.Log.of(self.iter, metrics)
            if self.config.trains:
                self._open()
            self._reporter.emit(event)

    def stop(self) -> None:
        """Have `fit` end after this iteration, as if it were the last. It is for callbacks."""
        self._wants_to_stop = True

    def _fit(self) -> None:
        self._wants_to_stop = False
        with self._guard.limits():
            fill(self._policy, self._guard, self._ranks, self._signals)
            if self.config.trains:
                with self._saved_on_error():
                    self._start()
                    while not self._is_over():
                        self._iterate(self._next_batches)
                    self._look(end=self.iter)
                    self._progress.finished = True
                    self._save()
                report_cache(self._policy)
                self._reporter.finish(self._progress, self.config.iters, self._wants_to_stop)
            if self.config.test:
                self._reporter.emit(self._evaluate(events.Test, self._data.test))

    def _iterate(self, read: Callable[[], list[TrainingBatch]]) -> events.Step:
        """One turn of the loop, on the batches that `read` gives."""
        self._policy.set_mode(training=True)  # A new plan is measured as the step will run.
        self._guard.make_room(self._save)
        started, rate = time.perf_counter(), self._updater.rate
        with self._phase(self._batches.phase):
            batches = read()
        rows, done = [row for batch in batches for row in batch.rows], self.iter + len(batches)
        own_metrics, grads = self._gradient(rows, count := sum(batch.count for batch in batches))
        with self._signals.held():
            metrics, norm, skipped = self._update(rows, count, own_metrics, grads, done)
            with self._phase("callback"):
                reading = meter.read()  # This waits for the device, which so confirms the update.
                self._progress.done, self._is_whole, self._samplings = done, True, 0
                outcome = metrics, rate, norm, time.perf_counter() - started, reading
                steps = step_events(done, batches, *outcome)
                self._reporter.steps(self._progress, steps, batches, skipped)
        self._look(end=self.config.iters)
        if done % self.config.save_every == 0 and not self._is_over():
            self._save()
        self._watch()
        return steps[-1]

    def _next_batches(self) -> list[TrainingBatch]:
        """One batch, or all of an update's if they share a prefix or streamed weights."""
        config, done, count = self.config, self.iter, 1
        if self._joins_batches:
            periods = config.grad_accumulation_steps, config.save_every, config.steps_per_eval
            count = min(config.iters - done, *(period - done % period for period in periods))
        return self._batches.following(done, count)

    def _gradient(self, rows: list[Row], count: float) -> tuple[list[tuple[int, Metrics]], Arrays]:
        """This rank's share: the numbers of its rows with their metrics, and their gradient."""
        mine = self._batches.share(rows)
        own = [rows[index] for index in mine]
        seed = derive_seed(self.config.seed, self.iter, 0, self._ranks.rank)
        self._guard.admit(own)
        with self._phase("step"):
            for attempt in self._guard.attempts():
                with attempt as plan:
                    metrics, grads = self._policy.forward_backward(own, count, seed, plan)
            self._policy.set_dropout(False)  # Callbacks and the caller may use the model next.
            self._guard.clear_full_cache()
            mx.random.seed(derive_seed(self.config.seed, self.iter, 1))  # This also renews its key.
        return list(zip(mine, metrics, strict=True)), grads

    def _update(
        self,
        rows: list[Row],
        count: float,
        own_metrics: list[tuple[int, Metrics]],
        grads: Arrays,
        done: int,
    ) -> tuple[list[Metrics], float | None, tuple[str, ...]]:
        """Returns all rows' metrics, and an update's gradient norm or the rows that spoiled it."""
        updater, progress = self._updater, self._progress
        with self._phase("optimizer"):
            by_row = dict(pair for own in self._ranks.reduce(own_metrics, grads) for pair in own)
            metrics = [by_row[index] for index in range(len(rows))]
            broken = [rows[i] for i in sorted(by_row) if not math.isfinite(by_row[i]["loss"])]
            self._is_whole = False  # An update works in place, so one that fails spoils the state.
            updater.accumulate(grads, count, [row.origin for row in broken or rows])
            if done % self.config.grad_accumulation_steps and not self._is_last(done):
                return metrics, None, ()
            skipped = updater.discard() if updater.culprits else ()
            progress.skips_in_a_row = progress.skips_in_a_row + 1 if skipped else 0
            return metrics, None if skipped else updater.apply(), skipped

    def _is_last(self, done: int) -> bool:
        """Tell whether the run ends here. A loop of `step` calls may go on while it has a rate."""
        config = self.config
        return done == config.iters and (self._call == "fit" or has_run_out(config, config.updates))

    def _check_has_a_rate(self) -> None:
        config = self.config
        if self.iter >= config.iters and has_run_out(config, int(self._updater.optimizer.step)):
            raise InputError(
                f"Step {self.iter + 1:,} would learn nothing: iters is {config.iters:,}, and the"
                " schedule has reached a rate of 0. Set iters to the length of the loop, with a"
                " schedule that spans it, or write lr_schedule: constant."
            )

    def _apply_last_gradients(self) -> None:
        """Make the partial update that `fit` ends with, if a loop is saved at its `iters`."""
        is_at_the_end = self.iter == self.config.iters and "iters" in self.config.model_fields_set
        if is_at_the_end and self._updater.grads and not self._updater.culprits:
            self._is_whole = False
            self._updater.apply()
            self._is_whole = True

    def _look(self, end: int) -> None:
        """Validate and sample, if that is due."""
        progress, every = self._progress, self.config.steps_per_eval
        if self._data.valid and progress.is_due(progress.validated_at, every, end):
            self._validate()
        if self._cases and progress.is_due(progress.sampled_at, every, end):
            self._sample()

    def _validate(self) -> None:
        progress, valid = self._progress, self._data.valid
        with self._phase("validation", rare=True):
            score = self._evaluate(events.Validation, valid)
        with self._signals.held():
            updates = int(self._updater.optimizer.step)
            if self._folder and progress.is_best(score.loss):
                self._folder.save_best(self._updater.trained)
            with self._phase("callback", rare=True):  # The device cannot fail from here on.
                progress.note_validation(score.loss, updates)
                self._reporter.validation(progress, score)

    def _sample(self) -> None:
        greedy = partial(
            self.generate, max_tokens=self.config.sample_max_tokens, temperature=0, seed=0
        )
        with self._phase("validation", rare=True):
            samples = answered(self._cases, self.iter, greedy)
        with self._signals.held(), self._phase("callback", rare=True):
            self._progress.sampled_at = self.iter
            self._reporter.emit(*samples)

    def _evaluate(self, kind: type[events.Validation], rows: Evaluation) -> events.Validation:
        parts = self._batches, self._policy, self._guard, self._gather
        return evaluate(kind, self.iter, rows, *parts)

    def _gather(self, value: Any) -> list[Any]:
        with self._signals.held():
            return self._ranks.gather(value)

    def _save(self) -> None:
        if self._folder:
            with self._signals.held():
                with self._phase("save", rare=True):
                    numbered = self.iter if self.iter % self.config.save_every == 0 else None
                    path = self._folder.save(self._updater.trained, numbered)
                    self._checkpoint()  # Last: until then a resumed run would write the rest again.
                with self._phase("callback", rare=True):
                    self._reporter.emit(events.Save(self.iter, str(path)))

    def _checkpoint(self) -> None:
        if self._folder:
            self._folder.check()
            if self._policy.reference:
                self._policy.reference.listen()
            data = build.data_at(self.config, self._data, self.iter)
            planned = self._guard.preferred_plan, bool(self._policy.cache)
            self._folder.save_checkpoint(self._updater, self._progress, data, *planned)

    def _watch(self) -> None:
        self._guard.observe(self.iter)
        for alarm in self._reporter.alarms_of_other_ranks():
            with self._phase("callback", rare=True):
                self._reporter.emit(alarm)

    def _is_over(self) -> bool:
        """A loop of `step` calls has no end that the trainer knows of."""
        if self._call != "fit":
            return False
        self._wants_to_stop = any(self._gather(self._wants_to_stop))
        patience = self.config.early_stopping_patience or math.inf
        is_stale = self._progress.validations_since_best >= patience
        return self.iter >= self.config.iters or is_stale or self._wants_to_stop

    def _start(self) -> None:
        progress, valid = self._progress, self._data.valid
        self._open()
        # Only a run that `fit` has left unfinished is kept from being started again by accident.
        self._has_started, progress.finished = True, self._call != "fit"
        if self._folder:
            self._folder.rewind(progress)
        rows = (row for batch in valid.stored() for row in batch)
        change = progress.measure_with(
            fingerprint(rows) if valid else None, self._objective.settings
        )
        trained = sum(tensor.size for tensor in self._updater.trained.values())
        self._reporter.start(progress, change, self.config.iters, self._source.name, trained)
        self._checkpoint()
        self._policy.set_mode(training=True)  # The guard may plan again.
        self._guard.start(self.iter)
        self._look(end=self.config.iters)

    def _open(self) -> None:
        """Until this is called, nothing is written."""
        if self._folder:
            self._folder.open()
        if self._policy.reference:
            self._policy.reference.start()

    def _recovering(self, work: Callable[[], None]) -> None:
        """Wherever MLX or the GPU fails in `work`, load the run again from its last checkpoint."""
        while True:
            try:
                if not self._is_loaded:
                    self._load()
                return work()
            except (RuntimeError, MemoryError) as error:
                if not (failure := failures.recognize(error)):
                    raise
            finally:
                self._rest()
            if self._ranks.size > 1:  # The other ranks have gone on, and cannot be called back.
                raise stop_for(failure, self._reporter.iters)
            self._retries.note(failure, self._reporter.iters)
            log.warning("Loading the run again, because %s.", failure.what)
            if self._is_loaded:
                self._is_loaded = False
                del self._data, self._reader, self._batches
                del self._policy, self._updater, self._guard
            gc.collect()  # The old model has to go before it is loaded again.
            meter.recover()

    def _load(self) -> None:
        parts = self._ranks, self._folder, self._retries, self._reporter.emit
        loaded = build.load(self.config, self._source, self._objective, self._given, *parts)
        self.config, self._data, self._policy, self._updater, self._guard, self._progress = loaded
        self._policy.disable_dropout = self.config.disable_dropout
        self._policy.set_dropout(False)
        self._reader = BatchReader(self._data.encoder, self.config.features)
        uses = self.config, self._data, self._policy, self._guard, self._ranks, self._gather
        self._batches = batches_for(self._objective, self._progress, self._rewards, *uses)
        self._cases = sample_cases(self.config, self._data, self._reader) if self._folder else []
        self._is_loaded = self._is_whole = True
        self._joins_batches = any(self._ranks.gather(self._guard.joins_batches))

    def _rest(self) -> None:
        """End what goes on in the background of training."""
        if self._has_started:
            self._has_started = False
            self._guard.detector.close()
            self._data.report_streams()
            self._policy.set_mode(training=False)

    @contextmanager
    def _saved_on_error(self) -> Iterator[None]:
        """Whatever ends the run in here, a signal included, the run is saved first."""
        self._signals = Signals()
        with self._signals:
            try:
                self._updater.start()
                yield
            except BaseException as error:
                self._signals.ignore()
                self._policy.set_dropout(False)
                if self._is_whole:
                    self._updater.restore_model()
                if self._folder and self._folder.is_open:
                    save = self._save if self._is_whole else None
                    rescue(error, self._folder, self.iter, save, self._policy.reference)
                raise

    @contextmanager
    def _working(self, call: str) -> Iterator[None]:
        """For `fit` and `step`, which all ranks call together."""
        if self._call:
            raise InputError(f"A callback cannot call {call}, since a step is under way.")
        with self._between_steps(), self._ranks.together():
            try:
                self._call = call
                with self._folder.in_use() if self._folder else nullcontext():
                    yield
            finally:
                self._call = None

    def _between_steps(self) -> AbstractContextManager[None]:
        if not self._is_loaded or not self._is_whole:
            raise MlxtuneError(
                "This trainer's state was lost in a failure. Make a new one with"
                f" {switch('resume')} to go on from the last save."
            )
        if not self._policy.engine.split.is_current():
            raise InputError(
                "What trains in the model has changed since this trainer was made, as when another"
                " trainer takes the model. Make a new trainer."
            )
        return self._notices()

    def _check_trains(self, method: str) -> None:
        if not self.config.trains:
            raise InputError(
                f"{method} needs a trainer that trains. Set train: true in its config."
            )

    def _phase(self, name: str, rare: bool = False) -> AbstractContextManager[None]:
        return self._guard.detector.phase(name, rare)
