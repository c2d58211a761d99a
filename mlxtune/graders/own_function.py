"""Call a user's own grader as TRL calls a reward function."""

import inspect
import math
import reprlib
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.data.cases import Case
from mlxtune.errors import InputError, TerminatedError
from mlxtune.generation.sample import Sample
from mlxtune.graders.builtin import tools_of
from mlxtune.user_code.event_loop import wait_for
from mlxtune.user_code.files import describe_error

Scores = list[float | None]


@dataclass
class TrainerState:
    """What TRL tells a reward function of the run, and the figures that the function logs."""

    global_step: int = 0
    max_steps: int = 0
    logged: list[tuple[str, float]] = field(default_factory=list)
    _notes: notices.Once = field(default_factory=notices.Once, repr=False, compare=False)

    def log_metric(self, name: str, value: float) -> None:
        self.logged.append((str(name), float(value)))

    def log_extra(self, column: str, values: object) -> None:
        self._notes.warn(
            "log-extra", "What log_extra is given is not kept. Pass numbers to log_metric instead."
        )


@dataclass(frozen=True)
class OwnFunction:
    """A user's function, which is called as TRL calls a reward function."""

    name: str
    function: Callable[..., Any]
    state: TrainerState

    def score(self, cases: Sequence[Case], samples: Sequence[Sample]) -> Scores:
        try:
            result = self._call(cases, samples)
        except TerminatedError:
            raise
        except (Exception, SystemExit) as error:
            where = self._failing_row(cases, samples) or f"the batch of {cases[0].origin}"
            what = describe_error(error, Path(self.name.rpartition(":")[0]))
            raise InputError(
                f"{self.name} failed on {where}: {what}. Correct the function."
            ) from error
        is_sequence = hasattr(result, "__len__") and not isinstance(result, str | dict)
        if not is_sequence or len(result) != len(cases):
            raise InputError(
                f"{self.name} returned {reprlib.repr(result)} for the {len(cases)} completions that"
                f" start at {cases[0].origin}. It should return a list with a number or None for"
                " each."
            )
        return [self._checked(value, case) for value, case in zip(result, cases, strict=True)]

    def _call(self, cases: Sequence[Case], samples: Sequence[Sample]) -> Any:
        """Call the function with those of TRL's arguments that it takes."""
        arguments = _trl_arguments(cases, samples, self.state)
        parameters = inspect.signature(self.function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in parameters}
        with redirect_stdout(sys.stderr):
            result = self.function(**arguments)
            if inspect.isawaitable(result):
                result = wait_for(result)
        return result.tolist() if hasattr(result, "tolist") else result

    def _failing_row(self, cases: Sequence[Case], samples: Sequence[Sample]) -> str | None:
        """Return the origin of the first row on which the function fails by itself."""
        for case, sample in zip(cases, samples, strict=True):
            try:
                self._call([case], [sample])
            except (Exception, SystemExit):
                return case.origin
        return None

    def _checked(self, value: Any, case: Case) -> float | None:
        if value is None:
            return None
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, str | bytes) and math.isfinite(value):
                return float(value)
        raise InputError(
            f"{self.name} returned {reprlib.repr(value)} for {case.origin}. It should return a"
            " finite number, or None for a row that it cannot judge."
        )


def _trl_arguments(
    cases: Sequence[Case], samples: Sequence[Sample], state: TrainerState
) -> dict[str, Any]:
    """Return a reward function's arguments. It may change them, as each entry is its own copy."""
    columns = {key for case in cases for key in case.columns if isinstance(key, str)}
    arguments: dict[str, Any] = {"expected": [case.expected for case in cases]}
    for key in columns - {"prompt"}:
        arguments[key] = [deepcopy(case.columns.get(key)) for case in cases]
    return arguments | {
        "prompts": [case.request if case.is_text else deepcopy(case.prompt) for case in cases],
        "completions": [
            _completion(case, sample) for case, sample in zip(cases, samples, strict=True)
        ],
        "completion_texts": [sample.text for sample in samples],
        "completion_ids": [sample.tokens[sample.weights != 0].tolist() for sample in samples],
        "trainer_state": state,
        "log_metric": state.log_metric,
        "log_extra": state.log_extra,
    }


def _completion(case: Case, sample: Sample) -> str | list[dict[str, Any]]:
    """Return a text if the row's prompt is a text, and otherwise a list of one message."""
    if not case.is_text:
        return [sample.as_message(tools_of(case))]
    if sample.text == sample.plain_text:
        return sample.text
    # Without the special tokens, nothing might show where a thought or a header ends.
    return sample.plain(sample.reply().answer)
