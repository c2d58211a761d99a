"""`mlxtune chat`: talk to a run's result, under the chat template that it was trained with."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mlxtune import notices
from mlxtune.agents.environment import Environment, Environments
from mlxtune.agents.episode import Episode
from mlxtune.agents.play import TurnLoop
from mlxtune.agents.transcript import Transcript
from mlxtune.config import Config
from mlxtune.config.named_code import note_unnamed_code, with_only_named_code
from mlxtune.data.batch_reader import BatchReader, EntryError
from mlxtune.data.cases import Case
from mlxtune.data.encode.errors import RecordError, TooLongError
from mlxtune.data.encode.messages import Chat
from mlxtune.data.encode.template import shared_start
from mlxtune.data.splits import without_rows
from mlxtune.errors import InputError, OutOfMemoryError
from mlxtune.generation.conversation_cache import ConversationCache
from mlxtune.generation.replies import Reply, parse_reply, without_unfinished_tag
from mlxtune.generation.sample import Sample, opening_of
from mlxtune.generation.sampler import Sampling
from mlxtune.generation.tool_calls import Tools
from mlxtune.output.terminal import only_new_warnings
from mlxtune.session.inference import inference_session, settings_for_answering, without_adapter
from mlxtune.session.session import Session
from mlxtune.text import printable

_RESET = "/reset"
_QUIT = "/quit"


def run(arguments: argparse.Namespace, given: Config) -> None:
    """Answer `--prompt`, or else each line of standard input."""
    sampling = Sampling(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temp,
        top_p=arguments.nucleus,
        top_k=0,
        seed=given.seed,
    )
    with only_new_warnings():
        changes = {"vision": True} if arguments.images else {}
        config, files = settings_for_answering(arguments.run, given, **changes)
        note_unnamed_code(config, given)
        config = with_only_named_code(config, given, passed=())
        environments = Environments(config)
        if arguments.base:
            config = without_adapter(config)
        data = without_rows(config, files)
        try:
            images = data.encoder.images.tags(arguments.images)
        except RecordError as error:
            raise InputError(f"--image: {error}") from None
        with inference_session(config, files, data) as session:
            conversation = _Conversation(session, config, sampling, images, environments)
            if arguments.prompt is None:
                conversation.hold()
            else:
                conversation.answer(arguments.prompt)


class _Conversation:
    """The messages so far, and the model that answers the next one.

    A model without a chat template continues each prompt, and remembers nothing.
    `images` are the tags that open each conversation. With `environments`, each of the user's
    messages starts an episode. An environment lasts as long as the conversation, and a game until
    its episode ends.
    """

    def __init__(
        self,
        session: Session,
        config: Config,
        sampling: Sampling,
        images: str,
        environments: Environments,
    ) -> None:
        self._config = config
        self._environments = environments
        self._environment: Environment | None = None
        self._images = images
        self._session = session
        self._sampling = sampling
        self._encoder = session.data.encoder
        self._reader = BatchReader(self._encoder, config.features)
        self._messages: Chat = []
        self._cache = ConversationCache()

    def hold(self) -> None:
        """Answer line after line, until the input ends or the user quits."""
        for line in _lines():
            if line.strip() == _QUIT:
                return
            if line.strip() == _RESET:
                self._messages, self._environment = [], None
            elif line.strip():
                try:
                    self.answer(line)
                except (InputError, OutOfMemoryError) as error:
                    notices.warn("no-answer", f"{error} {_RESET} clears the history.")

    def answer(self, prompt: str) -> None:
        try:
            self._take_turn(prompt)
        except InputError as error:
            raise InputError(f"There is no answer: {_reason_for(error)}") from None

    def _take_turn(self, prompt: str) -> None:
        if not self._messages:
            prompt = self._images + prompt
        messages = [*self._messages, {"role": "user", "content": prompt}]
        is_chat = self._encoder.format.has_template or self._images
        [tokens] = self._reader.prompts([messages if is_chat else prompt])
        if self._environments:
            request = messages if is_chat else prompt
            self._play(Case("the conversation", request, tokens, columns={"prompt": prompt}))
            return
        self._cache.settled = self._settled_length(messages, tokens) if is_chat else 0
        screen = _Screen()
        sample = self._sample(tokens, screen)
        screen.finish(sample.reply())
        self._end_with(messages, sample)

    def _play(self, case: Case) -> None:
        """Play an episode. Its calls, and all that responds to the model, go to standard error."""
        environment = self._environment or self._start(case)
        observation = None if self._environment else environment.observation
        transcript = Transcript(self._encoder, case, environment.schemas, observation)
        if observation:
            _show_aside(observation)
        if not isinstance(transcript.prompt, str):
            self._cache.settled = self._settled_length(
                transcript.prompt, transcript.tokens, environment.schemas
            )
        turns = TurnLoop(transcript, environment, self._config.max_turns)
        shown = 0
        while tokens := turns.next_prompt():
            for message in transcript.messages[shown:]:
                _show_response(message)
            # Until a turn is over, it is not known whether it is the answer or a call.
            screen = _Screen(streams_answer=not environment.schemas)
            sample = self._sample(tokens, screen)
            reply = sample.reply(environment.schemas)
            is_call = bool(environment.schemas and (reply.calls or reply.has_broken_call))
            screen.finish(reply, is_call)
            turns.hear(sample)
            shown = len(transcript.messages)
        episode = turns.episode(case)
        _explain_end_of_episode(episode)
        history = None
        if not environment.is_dialogue and not isinstance(episode.prompt, str):
            history = [*episode.prompt, *episode.messages[:-1]]
        self._end_with(history, sample)
        self._environment = environment if self._messages else None

    def _start(self, case: Case) -> Environment:
        try:
            return self._environments.start([case])[0]
        except InputError as error:
            raise InputError(
                f"{error} In chat, reset gets only prompt, so its other arguments need defaults."
            ) from None

    def _sample(self, tokens: list[int], screen: "_Screen") -> Sample:
        self._sampling = replace(self._sampling, seed=self._sampling.seed + 1)
        watch = partial(self._stream, screen, opening_of(tokens, self._encoder.tokenizer))
        return self._session.sample([tokens], self._sampling, watch, self._cache)[0]

    def _end_with(self, history: Chat | None, sample: Sample) -> None:
        """Take the model's last answer, and remember it after the `history`, if there is one."""
        reply = sample.reply()
        self._explain_ending(sample, reply)
        if history and not reply.is_thinking:
            # Calls stay as they were written. No tool answers them, which some templates demand.
            content = reply.answer if reply.calls else sample.plain(reply.answer)
            self._messages = [*history, {"role": "assistant", "content": content}]

    def _settled_length(self, messages: Chat, tokens: list[int], tools: Tools = None) -> int:
        """Return how many of a prompt's tokens the template will write alike in the next turn."""
        later = [*messages, {"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
        record = {self._config.features.chat_feature: later, "tools": tools}
        try:
            return shared_start(tokens, self._reader.prompts([record])[0])
        except InputError:  # There is no room for another turn, or the template takes none.
            return 0

    def _stream(self, screen: "_Screen", opening: str, answers: list[list[int]]) -> None:
        """Show the answer so far. The start of a stop, of a tag or of a character has to wait."""
        waiting = max(map(len, self._encoder.stops), default=1)
        text = self._encoder.tokenizer.decode(answers[0][:-waiting]).rstrip("\ufffd")
        screen.extend(parse_reply(without_unfinished_tag(opening + text), is_cut=True))

    def _explain_ending(self, sample: Sample, reply: Reply) -> None:
        if sample.finish_reason == "stop":
            if reply.is_thinking:
                notices.warn(
                    "thought-unfinished",
                    "The model stopped before it ended its thought, so there is no answer.",
                )
            return
        what = "The answer was cut off"
        if reply.is_thinking:
            what = "The thought was cut off before any answer"
        if len(sample.tokens) >= self._encoder.limit:
            notices.warn(
                "answer-cut", f"{what}, because the conversation fills the model's context."
            )
        else:
            notices.warn("answer-cut", f"{what}. --max-tokens allows a longer one.")


class _Screen:
    """Prints a reply as it grows: its reasoning to standard error, and its answer to the output."""

    def __init__(self, streams_answer: bool = True) -> None:
        self._streams_answer = streams_answer
        self._has_reached_answer = False
        self._reasoning = ""
        self._answer = ""

    def extend(self, reply: Reply) -> None:
        """Print what the reply has gained since the last call."""
        if not self._has_reached_answer and reply.reasoning.startswith(self._reasoning):
            more = reply.reasoning.removeprefix(self._reasoning)
            if reply.reasoning and reply.answer:
                more += "\n\n"
            print(printable(more), end="", file=sys.stderr, flush=True)
            self._reasoning = reply.reasoning
        if reply.answer:
            self._has_reached_answer = True
        if self._streams_answer and reply.answer.startswith(self._answer):
            print(printable(reply.answer.removeprefix(self._answer)), end="", flush=True)
            self._answer = reply.answer

    def finish(self, reply: Reply, is_call: bool = False) -> None:
        """Print the rest of the reply. If it `is_call`, none of it goes to the output."""
        self._streams_answer = not is_call
        self.extend(reply)
        if is_call:
            _show_aside(reply.answer)
            return
        if self._answer != reply.answer:  # A late tag has shown that this was not the answer.
            print("\n" + printable(reply.answer), end="")
        print(flush=True)


def _show_aside(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _show_response(message: dict[str, Any]) -> None:
    """Show a tool's result under the tool's name, or what a game has answered."""
    content = message["content"]
    _show_aside(f"{message['name']}: {content}" if message["role"] == "tool" else content)


def _explain_end_of_episode(episode: Episode) -> None:
    if episode.finish_reason == "max_turns":
        notices.warn("episode-cut", "The model has had all its turns. --max-turns allows more.")
    elif episode.finish_reason == "length" and episode.samples[-1].finish_reason == "stop":
        notices.warn("episode-cut", "The episode ends here, because it fills the model's context.")
    game = episode.environment
    if game and game.is_dialogue and (reward := game.reward()) is not None:
        _show_aside(f"The episode's reward is {reward:g}.")


def _reason_for(error: InputError) -> str:
    """Word an error for a conversation, which has no numbered prompts and no max_seq_length."""
    reason = error.reason if isinstance(error, EntryError) else error
    if isinstance(reason, TooLongError):
        return (
            f"it needs {reason.length:,} tokens, but the limit is {reason.limit:,}. Shorten it to"
            " fit the model's context."
        )
    return str(reason)


def _lines() -> Iterator[str]:
    """Yield the lines of standard input. A person at a terminal gets a hint and a prompt."""
    is_typed = sys.stdin is not None and sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  It gives `input` line editing and a history.
        print(f"{_RESET} starts a new conversation. {_QUIT} or Ctrl-D ends.", file=sys.stderr)
    try:
        while sys.stdin:
            yield input(">> " if is_typed else "")
    except UnicodeError:
        raise InputError("Standard input is not UTF-8 text. Save it as UTF-8.") from None
    except EOFError:
        return
