"""Call a user's own grader as TRL calls a reward function."""

import inspect
import json
import math
import reprlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxtune.agents.episode import Episode
from mlxtune.data.cases import Case
from mlxtune.errors import InputError, TerminatedError
from mlxtune.user_code.event_loop import wait_for
from mlxtune.user_code.files import describe_error

Scores = list[float | None]


@dataclass
class TrainerState:
    """What TRL tells a reward function of the run, and what the function logs."""

    global_step: int = 0
    max_steps: int = 0
    logged: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.logged.append((str(name), float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """Keep a value for each episode. They are copied as JSON, and what is none as text."""
        copied = json.loads(json.dumps(list(values), default=_as_json), parse_constant=str)
        self.extras.setdefault(str(column), []).extend(copied)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


@dataclass(frozen=True)
class OwnFunction:
    """A user's function, which is called as TRL calls a reward function."""

    name: str
    function: Callable[..., Any]
    state: TrainerState

    def score(self, episodes: Sequence[Episode]) -> Scores:
        cases = [episode.case for episode in episodes]
        try:
            result = self._call(episodes)
        except TerminatedError:
            raise
        except (Exception, SystemExit) as error:
            where = self._failing_row(episodes) or f"the batch of {cases[0].origin}"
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

    def _call(self, episodes: Sequence[Episode]) -> Any:
        """Call the function with those of TRL's arguments that it takes."""
        arguments = _trl_arguments(episodes, self.state)
        parameters = inspect.signature(self.function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in parameters}
        with redirect_stdout(sys.stderr):
            result = self.function(**arguments)
            if inspect.isawaitable(result):
                result = wait_for(result)
        return result.tolist() if hasattr(result, "tolist") else result

    def _failing_row(self, episodes: Sequence[Episode]) -> str | None:
        """Return the origin of the first row on which the function fails by itself."""
        for episode in episodes:
            try:
                self._call([episode])
            except (Exception, SystemExit):
                return episode.case.origin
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


def _trl_arguments(episodes: Sequence[Episode], state: TrainerState) -> dict[str, Any]:
    """Return a reward function's arguments. It may change them, as each entry is its own copy."""
    cases = [episode.case for episode in episodes]
    columns = {key for case in cases for key in case.columns if isinstance(key, str)}
    arguments: dict[str, Any] = {"expected": [case.expected for case in cases]}
    for key in columns - {"prompt"}:
        arguments[key] = [deepcopy(case.columns.get(key)) for case in cases]
    instances = [each.environment.instance if each.environment else None for each in episodes]
    if any(instance is not None for instance in instances):
        arguments["environments"] = instances
    return arguments | {
        "prompts": [
            each.case.request if _is_text(each) else deepcopy(each.prompt) for each in episodes
        ],
        "completions": list(map(_completion, episodes)),
        "completion_texts": [episode.text for episode in episodes],
        "completion_ids": [episode.completion_tokens for episode in episodes],
        "trainer_state": state,
        "log_metric": state.log_metric,
        "log_extra": state.log_extra,
    }


def _is_text(episode: Episode) -> bool:
    """Tell whether a function gets texts, and not messages, as TRL does for a plain prompt."""
    return episode.case.is_text and not episode.environment


def _completion(episode: Episode) -> str | list[dict[str, Any]]:
    if not _is_text(episode):
        return deepcopy(episode.messages)
    [sample] = episode.samples
    if sample.text == sample.plain_text:
        return sample.text
    # Without the special tokens, nothing might show where a thought or a header ends.
    return sample.plain(sample.reply().answer)
