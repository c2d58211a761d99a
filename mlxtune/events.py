"""What a run reports: to callbacks, to the terminal, and line by line to `metrics.jsonl`."""

from collections.abc import Callable
from dataclasses import dataclass, field

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Event:
    """`event` names the kind. `iter` is how many iterations are done."""

    event: str = field(init=False)
    iter: int


@dataclass(frozen=True)
class Start(Event):
    """Training begins, or with `iter` above 0 is resumed.

    Losses compare with earlier ones only while `beta` (for pairs) and the fingerprint
    `validation_set` stay the same.
    """

    event: str = field(default="start", init=False)
    iters: int
    model: str
    trainable_parameters: int
    format_version: int = FORMAT_VERSION
    ranks: int = 1
    validation_set: str | None = None
    beta: float | None = None


@dataclass(frozen=True)
class Planned(Event):
    """How steps run from here on, and the peaks to expect: MLX's and the process's."""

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
class Step(Event):
    """One iteration. `tokens` counts trained ones, and `peak_bytes` is this iteration's alone."""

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
    reward_margin: float | None = None
    reward_accuracy: float | None = None


@dataclass(frozen=True)
class Validation(Event):
    """The loss on the validation set."""

    event: str = field(default="validation", init=False)
    loss: float
    tokens: int
    seconds: float
    peak_bytes: int
    reward_margin: float | None = None
    reward_accuracy: float | None = None


@dataclass(frozen=True)
class Test(Validation):
    """The loss on the test set."""

    event: str = field(default="test", init=False)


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
