"""The turn loop: the model speaks, its environment responds, and so on until the episode ends."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from mlxtune.agents.environment import Environment, Environments, Response
from mlxtune.agents.episode import Episode, FinishReason, as_messages
from mlxtune.agents.transcript import Transcript
from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.data.splits import Splits
from mlxtune.generation.dialogue import Dialogue
from mlxtune.generation.sample import Sample
from mlxtune.generation.sampler import Sampling


class Player(Protocol):
    """The part of a session that plays episodes."""

    config: Config
    data: Splits

    def sample(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Sample]: ...

    def converse(self, dialogues: Sequence[Dialogue], sampling: Sampling) -> None: ...


def play(
    player: Player, cases: Sequence[Case], sampling: Sampling, environments: Environments | None
) -> list[Episode]:
    """Play an episode for each case, all at once. With nothing to act on, each is one answer."""
    if not environments:
        samples = player.sample([case.tokens for case in cases], sampling)
        return list(map(Episode.of_answer, cases, samples))
    dialogues = []
    for case, environment in zip(cases, environments.start(cases), strict=True):
        transcript = Transcript(
            player.data.encoder, case, environment.schemas, environment.observation
        )
        dialogues.append(TurnLoop(transcript, environment, player.config.max_turns))
    player.converse(dialogues, sampling)
    return [dialogue.episode(case) for case, dialogue in zip(cases, dialogues, strict=True)]


class TurnLoop:
    """An episode under way, as the `Dialogue` that the sampler talks to."""

    def __init__(
        self, transcript: Transcript, environment: Environment, max_turns: int | None
    ) -> None:
        self._transcript = transcript
        self._environment = environment
        self._max_turns = max_turns
        self._finish_reason: FinishReason | None = None
        self._response: Future[Response] | None = None
        self._calls = 0
        self._failed_calls = 0

    def next_prompt(self) -> list[int] | None:
        if self._response:
            response, self._response = self._response.result(), None
            self._take(response)
        return None if self._finish_reason else self._transcript.tokens

    def hear(self, sample: Sample) -> Future[Response] | None:
        """Pass an answer on. A game gets every move, since even its last may earn a reward."""
        message = self._transcript.add_answer(sample)
        environment = self._environment
        if not environment.is_dialogue:
            if sample.finish_reason == "length":
                self._finish_reason = "length"
            elif not environment.answers(message, sample):
                self._finish_reason = "stop"
            elif self._has_had_all_turns:
                self._finish_reason = "max_turns"
        if not self._finish_reason:
            self._response = environment.respond(message, sample)
        return self._response

    def episode(self, case: Case) -> Episode:
        """Return the episode, once it is over."""
        assert self._finish_reason
        transcript = self._transcript
        return Episode(
            case,
            as_messages(transcript.prompt),
            transcript.messages,
            transcript.samples,
            self._finish_reason,
            self._environment,
            self._calls,
            self._failed_calls,
        )

    @property
    def _has_had_all_turns(self) -> bool:
        return len(self._transcript.samples) == self._max_turns

    def _take(self, response: Response) -> None:
        self._calls += response.calls
        self._failed_calls += response.failed_calls
        if response.is_done:
            self._finish_reason = "stop"
        elif self._has_had_all_turns:
            self._finish_reason = "max_turns"
        elif not self._transcript.add_messages(response.messages):
            self._finish_reason = "length"
