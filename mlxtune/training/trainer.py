"""The trainer: the public face of a run, and its loop."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxtune import events
from mlxtune.agents.environment import Environments
from mlxtune.config import Config, ConfigSource, load_config
from mlxtune.config.named_code import passed_among
from mlxtune.data.batch_reader import BatchReader
from mlxtune.data.read.python_rows import Rows, as_sequence, given_sets
from mlxtune.device import system
from mlxtune.device.retries import explained
from mlxtune.engine.seeds import derive_seed
from mlxtune.errors import InputError
from mlxtune.model.loading import warn_of_limits
from mlxtune.objectives import Objective
from mlxtune.output.terminal import printing_notices, silence
from mlxtune.session.batch_source import TrainingBatch
from mlxtune.session.cache_filling import fill_caches, report_cache
from mlxtune.session.generating import Generating
from mlxtune.session.optimizer import has_run_out
from mlxtune.session.ranks import Ranks
from mlxtune.session.session import Session
from mlxtune.training import setup
from mlxtune.training.folder import RunFolder
from mlxtune.training.reporter import Outcome, Reporter, Result
from mlxtune.training.run import Run
from mlxtune.training.summary import NextCommands
from mlxtune.training.supervisor import Supervisor

_DEFAULT_DATA: Sequence[Any] = range(0)  # How `train` asks for the data that the config implies.


def train(  # noqa: PLR0913 (a documented signature)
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
    tools: Sequence[Callable[..., Any]] | None = None,
    environment_factory: Any = None,
) -> Result:
    """Do what `mlxtune lora` does: make a `Trainer` with these arguments, and `fit` it."""
    return Trainer(
        config,
        model,
        tokenizer,
        objective=objective,
        rewards=rewards,
        tools=tools,
        environment_factory=environment_factory,
        callbacks=callbacks,
        train_data=_DEFAULT_DATA if train_data is None else train_data,
        valid_data=valid_data,
        quiet=quiet,
    ).fit()


class Trainer(Generating):
    """A model with its adapters, optimizer and memory plan, and the folder that it saves to.

    `fit` trains on the data. A loop of one's own calls `step`, and needs no data.

    Args:
        config: The path of a YAML file, a mapping or a `Config`.
        model: A loaded mlx-lm model, which then trains in place of the one that the config names.
        tokenizer: Its tokenizer.
        objective: An `Objective` of one's own, in place of the one that the config names.
        rewards: Functions in TRL's form, for `objective: grpo`, in place of the config's `rewards`.
        tools: Functions that the model may call under `grpo`, in place of the config's `tools`.
        environment_factory: Makes each episode's environment, in place of `environment`.
        callbacks: Each is called with every event, as it happens.
        train_data: Records such as `{"text": ...}` or `Example`s, in place of the config's `data`.
        valid_data: The same for validation.
        quiet: Print nothing. Notices still go to the `mlxtune` logger.

    Raises:
        InputError: A setting, a row, the model or an adapter is wrong.
        OutOfMemoryError: The run cannot fit, or it was saved and stopped for lack of memory.
        MlxtuneError: The run could not go on for another reason.
    """

    def __init__(  # noqa: PLR0913 (a documented signature)
        self,
        config: ConfigSource,
        model: nn.Module | None = None,
        tokenizer: Any = None,
        *,
        objective: Objective | None = None,
        rewards: Sequence[Callable[..., Any]] | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment_factory: Any = None,
        callbacks: Iterable[events.Callback] = (),
        train_data: Rows | None = None,
        valid_data: Rows | None = None,
        quiet: bool = False,
    ) -> None:
        self._notices = silence if quiet else printing_notices
        self._call: str | None = None  # The name of `fit` or `step`, while one of them runs.
        self._wants_to_stop = False
        self._seeds_drawn = 0  # By `generate`, since the iteration `_seeds_drawn_after`.
        self._seeds_drawn_after = 0
        needs_data = train_data is _DEFAULT_DATA
        if needs_data:
            train_data = None
        needs_python = any(given is not None for given in (objective, train_data, valid_data))
        passed = passed_among(rewards=rewards, tools=tools, environment_factory=environment_factory)

        with self._notices():
            config = load_config(config)
            self._ranks = ranks = Ranks(config.rank_timeout)
            with ranks.together():
                has_rows = train_data is not None or config.given_rows is not None
                has_environment = bool(config.environment) or environment_factory is not None
                config = setup.complete_config(
                    config, ranks, has_rows or has_environment, needs_data, passed
                )
                has_data = config.names_data or has_rows
                rows = given_sets(train_data, valid_data, config)
                objective = setup.choose_objective(objective, config)
                environments = Environments(config, tools, environment_factory)
                own_rewards = setup.find_rewards(rewards, config, environments, has_data)
                self._folder = folder = RunFolder(config) if config.trains and ranks.leads else None
                with folder.in_use(release_on_error=True) if folder else nullcontext():
                    config, source = setup.find_model(config, model, tokenizer)
                    self._reporter = Reporter(config, ranks, folder, callbacks, quiet)
                    self._next_commands = NextCommands(config, needs_python)
                    job = setup.Job(config, source, objective, own_rewards, environments, rows)
                    self._supervisor = Supervisor(job, ranks, folder, self._reporter)
                    if folder and self.iter == 0:
                        warn_of_limits(self.model, self.config)

    @property
    def config(self) -> Config:
        """The settings, with all that follows from the data and from a stored run."""
        return self._supervisor.config

    @property
    def model(self) -> nn.Module:
        """The model as it stands, with its adapters."""
        return self.session.model

    @property
    def tokenizer(self) -> Any:
        return self.session.data.encoder.tokenizer

    @property
    def session(self) -> Session:
        """What runs the rows. It is for mlxtune's own use, and may change in any release."""
        return self._run.session

    @property
    def iter(self) -> int:
        """How many iterations are done, those before a resume included."""
        return self._supervisor.progress.done

    def fit(self) -> Result:
        """Train until the config's `iters` are done, and score the test set if it asks for that."""
        if self.config.trains and not self.session.data.train.feeds:
            raise InputError("There is no data to fit. Name it in data, or pass train_data.")
        with self._working("fit"), self._folder or nullcontext(), self._reporter, system.awake():
            self._supervisor.with_reloads(self._fit)
            return self._reporter.result()

    def step(self, rows: Rows, *, rewards: Sequence[float | None] | None = None) -> events.Step:
        """Train on one batch, and then validate, save and watch memory as `fit` would.

        Each row is a record as in a data file, an `Example`, or a pair of those. With several
        ranks, each passes the same rows.

        With `rewards`, under `objective: grpo`, each row is an episode of one's own: a sample from
        `generate`, or a list with one for each turn. Each `num_generations` in a row are a group.
        """
        self._check_trains("step")
        with self._working("step"):
            run = self._run
            make_batch = run.batch_of(as_sequence(rows, "rows"), rewards)
            with explained(run.done), run.session.running(), self._supervisor.saving_on_error():
                if not run.has_started:
                    run.start(has_an_end=False)
                self._check_has_a_rate()
                return self._iterate(lambda: [make_batch()])

    def logprobs(self, rows: Rows, *, adapter: bool = True) -> list[mx.array]:
        """Return each example's log-probabilities: a token's if its weight is not 0, and else 0.

        Rows are as for `step`, or lists of token ids. Without the `adapter`, the base model scores.
        """
        with self._public_call():
            examples = self._reader.examples(as_sequence(rows, "rows"))
            return [mx.array(line) for line in self.session.logprobs(examples, adapter)]

    def save(self, path: str | Path | None = None) -> Path:
        """Save the adapter, a checkpoint and the report, or with a `path`, only the adapter.

        Returns the folder, which mlx-lm loads as `adapter_path`. Only rank 0 writes.
        """
        self._check_trains("save")
        with self._public_call():
            run = self._run
            run.session.updater.start()
            if not self._call:
                self._apply_last_gradients()
            if path is None:
                run.open()
                run.save()
                if self._folder:
                    self._folder.request_report()
            elif self._folder:
                self._folder.save_copy(run.session.updater.trained, Path(path).expanduser())
        return Path(self.config.adapter_path if path is None else path).expanduser()

    def log(self, **metrics: float) -> None:
        """Record figures of one's own, for the terminal, trackers, history and report."""
        with self._notices():
            event = events.Log.of(self.iter, metrics)
            if self.config.trains:
                self._run.open()
            self._reporter.emit(event)

    def stop(self) -> None:
        """Have `fit` end after this iteration, as if it were the last. It is for callbacks."""
        self._wants_to_stop = True

    def _fit(self) -> None:
        """Train from where the run stands to its end, and then test."""
        self._wants_to_stop = False
        run = self._run
        with run.session.running():
            fill_caches(run.session)
            if run.config.trains:
                with self._supervisor.saving_on_error():
                    run.start(has_an_end=True)
                    while not self._is_over():
                        self._iterate(run.next_batches)
                    run.finish()
                self._report_end()
            if run.config.test:
                run.test()

    def _iterate(self, read_batches: Callable[[], list[TrainingBatch]]) -> events.Step:
        """Take one turn of the loop: batch, gradient, update, validate, save, watch."""
        run, session = self._run, self.session
        session.make_room(run.save)
        started = time.perf_counter()
        learning_rate = session.updater.rate

        with session.phase(run.source.phase):
            batches = read_batches()
        rows = [row for batch in batches for row in batch.rows]
        count = sum(batch.count for batch in batches)
        gradient = session.forward_backward(rows, run.source.share(rows), count, run.done)

        with session.process.signals.held():
            with session.phase("optimizer"):
                metrics = session.accumulate(gradient)
                is_update_due = self._is_update_due(run.done + len(batches))
                update = session.optim_step() if is_update_due else None
            step = run.record(batches, Outcome(metrics, update, learning_rate, started))

        run.validate_if_due()
        if run.done % run.config.save_every == 0 and not self._is_over():
            run.save()
        run.watch_memory()
        return step

    @property
    def _run(self) -> Run:
        return self._supervisor.run

    @property
    def _reader(self) -> BatchReader:
        return self._run.reader

    def _is_over(self) -> bool:
        """Tell whether `fit` has come to its end. A loop of `step` calls has none."""
        if self._call != "fit":
            return False
        run = self._run
        self._wants_to_stop = any(run.session.gather(self._wants_to_stop))
        return run.done >= run.config.iters or run.has_stopped_improving or self._wants_to_stop

    def _report_end(self) -> None:
        run = self._run
        report_cache(run.session)
        self._reporter.finish(
            run.progress, run.config.iters, self._wants_to_stop, self._next_commands
        )

    def _is_update_due(self, done: int) -> bool:
        """Tell whether an update is due. The last may be partial, unless a loop can go on."""
        config = self.config
        if done % config.grad_accumulation_steps == 0:
            return True
        return done == config.iters and (self._call == "fit" or has_run_out(config, config.updates))

    def _apply_last_gradients(self) -> None:
        """Make the partial update that `fit` ends with, if a loop is saved at its `iters`."""
        config, session = self.config, self.session
        is_at_the_end = self.iter == config.iters and "iters" in config.model_fields_set
        if is_at_the_end and session.updater.grads and not session.updater.culprits:
            session.optim_step()
            session.confirm()

    def _fresh_seed(self) -> int:
        """Return a seed that depends on the iteration, and on how many were drawn after it."""
        if self._seeds_drawn_after != self.iter:
            self._seeds_drawn_after = self.iter
            self._seeds_drawn = 0
        self._seeds_drawn += 1
        return derive_seed(self.config.seed, self.iter, 2, self._seeds_drawn)

    @contextmanager
    def _working(self, call: str) -> Iterator[None]:
        """Enter `fit` or `step`, which all ranks call together."""
        if self._call:
            raise InputError(f"A callback cannot call {call}, since a step is under way.")
        with self._public_call(), self._ranks.together():
            try:
                self._call = call
                with self._folder.in_use() if self._folder else nullcontext():
                    yield
            finally:
                self._call = None

    def _public_call(self) -> AbstractContextManager[None]:
        """Check that the model can be used, and return the context in which notices print."""
        self._supervisor.check_usable()
        return self._notices()

    def _check_trains(self, method: str) -> None:
        if not self.config.trains:
            raise InputError(
                f"{method} needs a trainer that trains. Set train: true in its config."
            )

    def _check_has_a_rate(self) -> None:
        config = self.config
        if self.iter >= config.iters and has_run_out(config, self.session.updater.updates):
            raise InputError(
                f"Step {self.iter + 1:,} would learn nothing: iters is {config.iters:,}, and the"
                " schedule has reached a rate of 0. Set iters to the length of the loop, with a"
                " schedule that spans it, or write lr_schedule: constant."
            )
