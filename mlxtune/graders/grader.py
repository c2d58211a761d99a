"""Find a grader by its name, and call a user's own as TRL calls a reward function."""

import inspect
import logging
import math
import reprlib
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any

from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.errors import InputError, TerminatedError, first_line, near_miss
from mlxtune.generation.replies import Reply
from mlxtune.generation.sampler import Sample
from mlxtune.graders.builtin import BUILT_IN, tools_of
from mlxtune.graders.event_loop import wait_for

log = logging.getLogger(__name__)

Scores = list[float | None]


@dataclass
class TrainerState:
    """What TRL tells a reward function of the run, and the figures that the function logs."""

    global_step: int = 0
    max_steps: int = 0
    logged: list[tuple[str, float]] = field(default_factory=list)
    _has_warned: bool = False

    def log_metric(self, name: str, value: float) -> None:
        self.logged.append((str(name), float(value)))

    def log_extra(self, column: str, values: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("What log_extra is given is not kept. Pass numbers to log_metric instead.")


@dataclass(frozen=True)
class Grader:
    """`score` gives a number for each answer, or None where it does not apply."""

    name: str
    score: Callable[[Sequence[Case], Sequence[Sample]], Scores]
    is_built_in: bool = False


def is_code(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def metric_flags(config: Config) -> list[str] | None:
    """Returns the words that `mlxtune eval RUN` needs after it, to score a run with this config.

    Code runs only if the command names it. The result is None if no command can do that, because
    the rewards are functions that a program passed.
    """
    if not config.method.has_rewards:
        return []
    if not config.rewards:
        return None
    return ["--metric", *dict.fromkeys(config.rewards)] if any(map(is_code, config.rewards)) else []


def find_graders(
    wanted: Sequence[str | Callable[..., Any]],
    state: TrainerState | None = None,
    kind: str = "metric",
) -> list[Grader]:
    """Each is a function, a built-in one's name, or `FILE.py:FUNCTION`. That file is run, once."""
    modules: dict[str, ModuleType] = {}
    graders, state = [], state or TrainerState()
    names = [each if isinstance(each, str) else _name_of(each) for each in wanted]
    for name, found in zip(names, wanted, strict=True):
        file, _, function = name.rpartition(":")
        if isinstance(found, str) and name in BUILT_IN:
            graders.append(Grader(name, partial(_one_by_one, BUILT_IN[name]), is_built_in=True))
            continue
        if isinstance(found, str) and not is_code(name):
            hint = f" Did you mean {meant}?" if (meant := near_miss(name, BUILT_IN)) else ""
            raise InputError(
                f"There is no {kind} {name}.{hint} Choose from {', '.join(BUILT_IN)}, or name your"
                " own as FILE.py:FUNCTION."
            )
        if isinstance(found, str):
            module = modules[file] = modules.get(file) or _imported(Path(file).expanduser())
            found = getattr(module, function, "")
        if not callable(found):
            raise InputError(f"{file or kind + 's'} has no function {function}. Check its name.")
        is_ambiguous = sum(other.rpartition(":")[2] == function for other in names) > 1
        score = partial(_as_trl, name, partial(_call, found, state))
        graders.append(Grader(name if is_ambiguous else function, score))
    return graders


def _name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _one_by_one(
    function: Callable[[Reply, Case], bool | None], cases: Sequence[Case], samples: Sequence[Sample]
) -> Scores:
    pairs = zip(cases, samples, strict=True)
    verdicts = (function(sample.reply(tools_of(case)), case) for case, sample in pairs)
    return [None if verdict is None else float(verdict) for verdict in verdicts]


def _imported(path: Path) -> ModuleType:
    """As when Python runs the file, it can import the files beside it."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    spec = util.spec_from_file_location(f"_graders_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    sys.path.append(str(path.parent.absolute()))
    try:
        with redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} does not load: {_described(error, path)}. Correct it.") from None
    return module


def _as_trl(
    name: str, call: Callable[..., Any], cases: Sequence[Case], samples: Sequence[Sample]
) -> Scores:
    try:
        found = call(cases, samples)
    except TerminatedError:
        raise
    except (Exception, SystemExit) as error:
        where = _failing_row(call, cases, samples) or f"the batch of {cases[0].origin}"
        what = _described(error, Path(name.rpartition(":")[0]))
        raise InputError(f"{name} failed on {where}: {what}. Correct the function.") from error
    if isinstance(found, str | dict) or not hasattr(found, "__len__") or len(found) != len(cases):
        raise InputError(
            f"{name} returned {reprlib.repr(found)} for the {len(cases)} completions that start at"
            f" {cases[0].origin}. It should return a list with a number or None for each."
        )
    return [_number(name, value, case) for value, case in zip(found, cases, strict=True)]


def _call(
    function: Callable[..., Any],
    state: TrainerState,
    cases: Sequence[Case],
    samples: Sequence[Sample],
) -> Any:
    """Calls a function with TRL's arguments. It may change them, as each entry is its own copy."""
    fields = {key for case in cases for key in case.columns if isinstance(key, str)}
    arguments: dict[str, Any] = {"expected": [case.expected for case in cases]}
    for key in fields - {"prompt"}:
        arguments[key] = [deepcopy(case.columns.get(key)) for case in cases]
    arguments["prompts"] = [c.request if c.is_text else deepcopy(c.prompt) for c in cases]
    arguments["completions"] = list(map(_completion, cases, samples))
    arguments["completion_texts"] = [sample.text for sample in samples]
    arguments["completion_ids"] = [s.tokens[s.weights != 0].tolist() for s in samples]
    arguments |= {"trainer_state": state, "log_metric": state.log_metric}
    arguments |= {"log_extra": state.log_extra}
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        arguments = {key: value for key, value in arguments.items() if key in parameters}
    with redirect_stdout(sys.stderr):
        found = function(**arguments)
        found = wait_for(found) if inspect.isawaitable(found) else found
    return found.tolist() if hasattr(found, "tolist") else found


def _completion(case: Case, sample: Sample) -> str | list[dict[str, Any]]:
    """Returns a text if the row's prompt is a text, and otherwise a list of one message."""
    if not case.is_text:
        return [sample.as_message(tools_of(case))]
    if sample.text == sample.plain_text:
        return sample.text
    # Without the special tokens, nothing might show where a thought or a header ends.
    return sample.plain(sample.reply().answer)


def _failing_row(
    call: Callable[..., Any], cases: Sequence[Case], samples: Sequence[Sample]
) -> str | None:
    for case, sample in zip(cases, samples, strict=True):
        try:
            call([case], [sample])
        except (Exception, SystemExit):
            return case.origin
    return None


def _number(name: str, value: Any, case: Case) -> float | None:
    if value is None:
        return None
    try:
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(
        f"{name} returned {reprlib.repr(value)} for {case.origin}. It should return a finite"
        " number, or None for a row that it cannot judge."
    )


def _described(error: BaseException, file: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == file.name]
    return f"{type(error).__name__}: {first_line(error)}" + (
        f" (line {lines[-1]})" if lines else ""
    )
