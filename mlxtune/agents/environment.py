"""What answers the model in an episode: the user's tools, and an object with `reset`.

Tools and environments are taken as TRL's `GRPOTrainer` takes them. An environment may have `step`
in place of tools.
"""

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlxtune import notices
from mlxtune.agents.environment_class import EnvironmentClass, Factory
from mlxtune.agents.results import ResultWriter
from mlxtune.agents.tools import Outcome, call_tool, schemas_of, thread_problem
from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.errors import InputError
from mlxtune.generation.sample import Sample
from mlxtune.user_code.files import UserFiles, is_code
from mlxtune.user_code.threads import divert_printing, in_background
from mlxtune.user_code.worker import Worker

Message = dict[str, Any]
_UNREADABLE = "The tool call could not be parsed."


@dataclass(frozen=True)
class Response:
    """The messages that answer one turn of the model. After one that `is_done`, it has no more."""

    messages: list[Message]
    calls: int = 0
    failed_calls: int = 0
    is_done: bool = False


class Environments:
    """Makes an `Environment` for each episode, from what the config names or a program passes.

    Rewards that are found through `files` share their state with the tools of the same file.
    """

    def __init__(
        self,
        config: Config,
        tools: Sequence[Callable[..., Any]] | None = None,
        factory: Factory | Mapping[str, Factory] | None = None,
        files: UserFiles | None = None,
    ) -> None:
        self.files = files or UserFiles()
        self.timeout = config.tool_timeout
        self.notes = notices.Once()
        self.writer = ResultWriter(config.max_seq_length, self.notes)
        self.tools = self._tools(config, tools)
        self.schemas = schemas_of(self.tools)
        self._classes = {
            key: EnvironmentClass(each, self.tools, self.timeout)
            for key, each in self._factories(config, factory).items()
        }
        rewarding = {each.name for each in self._classes.values() if each.gives_reward}
        self.gives_reward = bool(rewarding)
        self.name = rewarding.pop() if len(rewarding) == 1 else "environment"
        if not self:
            _refuse_limits(config)

    @property
    def has_tools(self) -> bool:
        """Whether the model is offered tools in every episode."""
        of_classes = [each.schemas for each in self._classes.values()]
        return all(of_classes or [self.schemas])

    def __bool__(self) -> bool:
        return bool(self.tools or self._classes)

    def start(self, cases: Sequence[Case]) -> list["Environment"]:
        """Make and reset an environment for each case.

        An `async` reset runs beside the others. Plain ones take turns, as in TRL, since many seed
        the `random` module and then draw from it.
        """
        if self:
            divert_printing()
        environments = []
        resets = []
        for case in cases:
            kind = self._class_for(case)
            environment = Environment(self, kind, case.origin)
            environments.append(environment)
            if kind is None:
                continue
            row = deepcopy(dict(case.columns))
            if None not in self._classes:
                del row["environment"]
            if kind.resets_side_by_side:
                resets.append(in_background(partial(environment.reset, row)))
            else:
                environment.reset(row)
        for reset in resets:
            reset.result()
        return environments

    def _class_for(self, case: Case) -> EnvironmentClass | None:
        if not self._classes or None in self._classes:
            return self._classes.get(None)
        key = case.columns.get("environment")
        if not isinstance(key, str) or key not in self._classes:
            raise InputError(
                f"The column environment of {case.origin} is {reprlib.repr(key)}. It should be one"
                f" of the keys of environment_factory: {', '.join(map(str, self._classes))}."
            )
        return self._classes[key]

    def _tools(self, config: Config, given: Any) -> list[Callable[..., Any]]:
        if not given:
            names = dict.fromkeys(config.tools or ())
            return [self._found(name, "tools", "function") for name in names]
        if config.tools or not isinstance(given, Sequence) or not all(map(callable, given)):
            raise InputError("tools should be a list of functions, with none in the config.")
        return list(given)

    def _factories(self, config: Config, given: Any) -> dict[str | None, Factory]:
        """Return the factories by the value of the column `environment`, or one under None."""
        if given is None:
            if not config.environment:
                return {}
            return {None: self._found(config.environment, "environment", "class")}
        if config.environment:
            raise InputError("Give environment_factory or the setting environment, but not both.")
        factories = dict(given) if isinstance(given, Mapping) else {None: given}
        if not factories or not all(map(callable, factories.values())):
            raise InputError(
                "environment_factory should be a class, or a function that makes an environment."
                " Pass the class itself, and not an object of it."
            )
        return factories

    def _found(self, name: str, setting: str, kind: str) -> Any:
        if not is_code(name):
            raise InputError(f"{setting} has {name}. Write it as FILE.py:{kind.upper()}.")
        found = self.files.find(name)
        if not callable(found):
            file, _, attribute = name.rpartition(":")
            raise InputError(f"{file} has no {kind} {attribute}. Check its name.")
        return found


class Environment:
    """The tools of one episode, and the user's object for it, which is `instance`.

    `schemas` describe the tools to the chat template, and `observation` is what `reset` returned.
    """

    def __init__(self, owner: Environments, kind: EnvironmentClass | None, origin: str) -> None:
        self.instance: Any = None
        self.observation: str | None = None
        self.schemas = (kind.schemas if kind else owner.schemas) or None
        self.is_dialogue = bool(kind and kind.has_step)
        self._owner = owner
        self._kind = kind
        self._origin = origin
        self._worker = Worker(owner.timeout)
        self._tools = {tool.__name__: tool for tool in owner.tools}
        self._rewards: list[float] = []
        self._is_scored = False

    def reset(self, row: dict[str, Any]) -> None:
        """Make the user's object, and reset it with those of the row's columns that it takes."""
        assert self._kind
        self.instance = self._run(self._kind.factory)
        self._tools |= {name: getattr(self.instance, name) for name in self._kind.tool_names}
        parameters = inspect.signature(self.instance.reset).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            row = {key: value for key, value in row.items() if key in parameters}
        observation = self._run(partial(self.instance.reset, **row))
        if not isinstance(observation, str | list | None):
            raise self._wrong_result("reset", observation, "a text for the prompt, or None")
        if observation is not None:
            self.observation = self._owner.writer.text_of(observation, f"{self._kind.name}.reset")

    def answers(self, message: Message, sample: Sample) -> bool:
        """Tell whether there is anything to respond to in the model's turn."""
        return self.is_dialogue or bool(self._calls_in(message)) or self._has_bad_call(sample)

    def respond(self, message: Message, sample: Sample) -> Future[Response]:
        """Begin to answer the model's turn: with the results of its calls, or else with `step`."""
        divert_printing()
        calls = self._calls_in(message)
        has_bad_call = self._has_bad_call(sample)
        if self.is_dialogue and not calls and not has_bad_call:
            reply = sample.plain(sample.reply(self.schemas).answer)
            return in_background(partial(self._step, reply))
        return in_background(partial(self._call_tools, calls, has_bad_call))

    def reward(self) -> float | None:
        """Return the sum of what `step` and `get_reward` give, once the episode is over."""
        if self._kind and self._kind.has_get_reward and not self._is_scored:
            divert_printing()
            self._add_reward(self._get_reward(), "get_reward")
            self._is_scored = True
        return sum(self._rewards) if self._rewards else None

    def _get_reward(self) -> Any:
        """Call `get_reward`. A call that is stuck may hold what it needs, such as a database."""
        may_be_held_up = self._worker.has_lost_its_thread
        try:
            return self._run(self.instance.get_reward)
        except InputError as error:
            if not may_be_held_up:
                raise
            self._owner.notes.warn(
                "reward-after-stuck-call",
                "An episode in which a call is still running gets nothing from get_reward if that"
                f" fails, as it did here. {error}",
            )
            return None

    def _calls_in(self, message: Message) -> list[dict[str, Any]]:
        if not self._tools:
            return []
        return [call["function"] for call in message.get("tool_calls", ())]

    def _has_bad_call(self, sample: Sample) -> bool:
        if not self._tools or sample.finish_reason == "length":  # It was cut, and not miswritten.
            return False
        return sample.reply(self.schemas).has_broken_call

    def _call_tools(self, calls: list[dict[str, Any]], has_bad_call: bool) -> Response:
        """Make a turn's calls in the order in which they were written, as one may need another.

        Only `async` functions that belong to no environment run beside the rest.
        """
        begun = {
            index: in_background(partial(self._call, call, Worker(self._owner.timeout)))
            for index, call in enumerate(calls)
            if self._runs_beside_others(call["name"])
        }
        outcomes = [
            (call["name"], begun[i].result() if i in begun else self._call(call, self._worker))
            for i, call in enumerate(calls)
        ]
        if has_bad_call:
            outcomes.append(("unknown", Outcome.failure(_UNREADABLE)))
        messages = [
            {"role": "tool", "name": name, "content": outcome.text} for name, outcome in outcomes
        ]
        failed_calls = sum(outcome.has_failed for _, outcome in outcomes)
        return Response(messages, len(outcomes), failed_calls, is_done=not outcomes)

    def _runs_beside_others(self, name: str) -> bool:
        tool = self._tools.get(name)
        return inspect.iscoroutinefunction(tool) and tool in self._owner.tools

    def _call(self, call: dict[str, Any], worker: Worker) -> Outcome:
        name = call["name"]
        if name not in self._tools:
            return Outcome.failure(f"Tool {name} not found.")
        outcome = call_tool(self._tools[name], call["arguments"], worker, self._owner.writer)
        if outcome.has_timed_out:
            self._owner.notes.warn(
                "tool-timed-out",
                f"The tool {name} did not finish in {worker.timeout:g} seconds, so the call counts"
                " as failed. If tools need longer, raise tool_timeout.",
            )
        elif not outcome.has_failed and (problem := thread_problem(name, outcome.text)):
            self._owner.notes.warn("tool-needs-main-thread", problem)  # It caught the error itself.
        return outcome

    def _step(self, reply: str) -> Response:
        assert self._kind
        result = self._run(partial(self.instance.step, reply))
        wanted = (
            "(observation, reward, done): a text, a number, and True or False. If step is meant as"
            " a tool, give it the return type str"
        )
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise self._wrong_result("step", result, wanted)
        observation, reward, is_done = result
        if not _is_truth_value(is_done) or not (is_done or isinstance(observation, str)):
            raise self._wrong_result("step", result, wanted)
        self._add_reward(reward, "step")
        if is_done:
            return Response([], is_done=True)
        text = self._owner.writer.text_of(observation, f"{self._kind.name}.step")
        return Response([{"role": "user", "content": text}])

    def _add_reward(self, value: Any, method: str) -> None:
        if value is None:
            return
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, str | bytes) and math.isfinite(value):
                self._rewards.append(float(value))
                return
        raise self._wrong_result(method, value, "a finite number as the reward, or None")

    def _run(self, function: Callable[[], Any]) -> Any:
        assert self._kind
        return self._kind.run(function, self._worker, self._origin)

    def _wrong_result(self, method: str, result: Any, wanted: str) -> InputError:
        assert self._kind
        return InputError(
            f"{self._kind.name}.{method} returned {reprlib.repr(result)} for {self._origin}. It"
            f" should return {wanted}."
        )


def _refuse_limits(config: Config) -> None:
    """Raise if episodes are limited although there are none: the tools may have been forgotten."""
    for name in ("max_turns", "tool_timeout"):
        if getattr(config, name) != Config.model_fields[name].default:
            raise InputError(
                f"{name} is set, but nothing responds to the model, so it speaks only once. Name"
                f" tools or an environment, or remove {name}."
            )


def _is_truth_value(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 0 and value in (True, False)
