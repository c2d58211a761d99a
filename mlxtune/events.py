"""What a run reports: to callbacks, to the terminal, and line by line to `metrics.jsonl`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mlxtune.errors import InputError

FORMAT_VERSION = 1
METRICS_WITH_FIELDS = "reward_margin", "reward_accuracy", "reward"
"""These are fields of events, as well as being in their `metrics`."""


@dataclass(frozen=True)
class Event:
    """Something that happened in a run. `event` names its kind, and `iter` iterations are done."""

    event: str = field(init=False)
    iter: int


@dataclass(frozen=True)
class Start(Event):
    """Training begins, or with `iter` above 0 is resumed.

    Losses compare with earlier ones only while `objective_settings` and the fingerprint
    `validation_set` stay the same.
    """

    event: str = field(default="start", init=False)
    iters: int
    model: str
    trainable_parameters: int
    format_version: int = FORMAT_VERSION
    ranks: int = 1
    validation_set: str | None = None
    objective_settings: dict[str, Any] = field(default_factory=dict, hash=False)
    objective: str = "sft"
    preferred_adapter: str = "best"


@dataclass(frozen=True)
class Planned(Event):
    """How steps run from here on, and the peaks to expect: MLX's and the process's.

    `cached_blocks` is the number of blocks that the frozen cache stands in for.
    """

    event: str = field(default="plan", init=False)
    recompute: bool
    tile_tokens: int
    part_tokens: int | None
    inputs_on_disk: bool
    weights_on_disk: bool
    peak_bytes: int
    process_bytes: int
    budget_bytes: int
    keep_tokens: int = 0
    keep_blocks: int = 0
    cached_blocks: int = 0


@dataclass(frozen=True)
class Alarm(Event):
    """Memory grows. The `cause` is `arrays`, `buffers`, `host`, or `system` for other programs.

    `holder` names what keeps the memory, if that could be found.
    """

    event: str = field(default="alarm", init=False)
    cause: str
    bytes_per_iter: float
    iters_left: int | None
    since_iter: int
    phase: str | None
    message: str
    rank: int = 0
    holder: str | None = None


@dataclass(frozen=True)
class AllClear(Event):
    """The growth has stopped, so the alarms of this `cause` and `rank` are withdrawn.

    `arrays` and `buffers` are withdrawn together.
    """

    event: str = field(default="all_clear", init=False)
    cause: str
    message: str
    rank: int = 0


@dataclass(frozen=True)
class _Measured(Event):
    """An event with the objective's own `metrics`, such as a reward's margin."""

    metrics: dict[str, float] = field(default_factory=dict, kw_only=True, hash=False)
    reward_margin: float | None = field(default=None, init=False)
    reward_accuracy: float | None = field(default=None, init=False)
    reward: float | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        for name in METRICS_WITH_FIELDS:
            object.__setattr__(self, name, self.metrics.get(name))


@dataclass(frozen=True)
class Step(_Measured):
    """One iteration. `tokens` counts trained ones, and `peak_bytes` is this iteration's alone.

    The loss and the metrics are means over `count`: the tokens' weights, or the pairs.
    """

    event: str = field(default="step", init=False)
    loss: float
    learning_rate: float
    grad_norm: float | None
    tokens: int
    seq_len: int
    seconds: float
    peak_bytes: int
    active_bytes: int
    cache_bytes: int
    process_bytes: int
    count: float = 1


@dataclass(frozen=True)
class Validation(_Measured):
    """The loss on the validation set."""

    event: str = field(default="validation", init=False)
    loss: float
    tokens: int
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Test(Validation):
    """The loss on the test set."""

    event: str = field(default="test", init=False)


@dataclass(frozen=True)
class SampleAnswer(Event):
    """The model's likeliest `answer` to the prompt of this `number` in `sample_prompts`."""

    event: str = field(default="sample", init=False)
    number: int
    prompt: str
    answer: str
    expected: str | None = None


@dataclass(frozen=True)
class Completions(Event):
    """The best and the worst completion of the `row` whose rewards differed most in a batch."""

    event: str = field(default="completions", init=False)
    row: str
    prompt: str
    best: str
    best_reward: float
    worst: str
    worst_reward: float


@dataclass(frozen=True)
class Log(Event):
    """Figures that a program has given to `Trainer.log`."""

    event: str = field(default="log", init=False)
    metrics: dict[str, float]

    @classmethod
    def of(cls, iteration: int, figures: dict[str, Any]) -> "Log":
        """Make the event from plain numbers only, since an array would keep its graph alive."""
        try:
            return cls(iteration, {name: float(value) for name, value in figures.items()})
        except (TypeError, ValueError):
            raise InputError(f"log takes one number for each of {', '.join(figures)}.") from None


@dataclass(frozen=True)
class Skip(Event):
    """An update was left out, because these rows gave a gradient that is not finite."""

    event: str = field(default="skip", init=False)
    rows: tuple[str, ...]


@dataclass(frozen=True)
class Save(Event):
    """The adapter was written."""

    event: str = field(default="save", init=False)
    path: str


@dataclass(frozen=True)
class End(Event):
    """Training has finished."""

    event: str = field(default="end", init=False)


@dataclass(frozen=True)
class Stop(Event):
    """Training ended early, for an error or because it was `interrupted`. Only in the file."""

    event: str = field(default="stop", init=False)
    reason: str
    interrupted: bool


Callback = Callable[[Event], object]
