"""The messages of an episode, and the exact tokens that the model reads before each answer."""

from dataclasses import replace
from typing import Any

from mlxtune.agents.context import ChatContext, TextContext
from mlxtune.data.cases import Case
from mlxtune.data.encode.drops import lost_tool_parts
from mlxtune.data.encode.errors import RecordError, TemplateError, TooLongError
from mlxtune.data.encode.forms import Content, with_chat_settings
from mlxtune.data.encode.messages import Chat, turn
from mlxtune.data.encode.record import Record
from mlxtune.data.encode.row_notices import LostToTemplate
from mlxtune.data.encode.template import Renderer
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.errors import InputError
from mlxtune.generation.replies import parse_reply
from mlxtune.generation.sample import Sample
from mlxtune.generation.tool_calls import Tools

_CHAT_SETTINGS = ("system", "tools", "chat_template_kwargs")


class Transcript:
    """A conversation that starts with a case's prompt, and grows by answers and messages in turn.

    `prompt` is the case's, as messages or as a text, with the `observation` at its end. `messages`
    is all that came after it, and `tokens` is the whole context of the next answer.
    """

    def __init__(
        self, encoder: Encoder, case: Case, schemas: Tools = None, observation: str | None = None
    ) -> None:
        self._encoder = encoder
        self._origin = case.origin or "the prompt"
        self._schemas = schemas or None
        self._context: ChatContext | TextContext | None = None
        self.prompt = _with_observation(case.prompt, observation)
        self.messages: Chat = []
        self.samples: list[Sample] = []
        self.tokens = case.tokens
        self._columns = case.columns
        if not observation and not case.request:
            raise InputError(
                f"{self._origin}: the prompt is empty. Have reset return one, or name the column"
                " that holds it in prompt_feature."
            )
        if schemas or observation:
            try:
                self.tokens = self._first_tokens()
            except RecordError as error:
                raise InputError(f"{self._origin}: {error}") from None

    def add_answer(self, sample: Sample) -> dict[str, Any]:
        """Add what the model wrote after `tokens`, and return it as a message."""
        message = sample.as_message(self._schemas)
        self.samples.append(sample)
        self.messages.append(message)
        return message

    def add_messages(self, messages: Chat) -> bool:
        """Add the results or the user's messages that follow the last answer.

        If no token of a further answer would fit after them, change nothing and return False.
        """
        try:
            context = self._context or self._first_context()
            longer = context.extended(self.samples[-1], messages)
        except RecordError as error:
            raise InputError(f"{self._origin}: {error}") from None
        if longer is None:
            return False
        self._context = longer
        self.tokens = longer.tokens
        self.messages += messages
        return True

    def _first_tokens(self) -> list[int]:
        request = self._request()
        if self._schemas:
            self._check_tools(request)
        tokens = self._encoder.prompt(request)
        if len(tokens) >= self._encoder.limit:
            added = "the tools' schemas" if self._schemas else "the text from reset"
            raise RecordError(
                f"the prompt leaves no room for an answer. With {added},"
                f" {TooLongError(len(tokens) + 1, self._encoder.limit)}"
            )
        return tokens

    def _first_context(self) -> ChatContext | TextContext:
        if not isinstance(self.prompt, str):
            return ChatContext.of(self._encoder, self._request(), self.tokens)
        if self._encoder.format.has_template:
            raise RecordError(
                "the prompt is a text that the chat template is not applied to, so no further turn"
                " can be added. Give it as messages, or set chat_template: none."
            )
        return TextContext(self._encoder, self.tokens)

    def _request(self) -> Content:
        """Return the prompt with the row's template variables, and with the tools on offer."""
        if isinstance(self.prompt, str):
            return Content("strings", self.prompt)
        record = Record(self._columns, _CHAT_SETTINGS)
        request = with_chat_settings(
            Content("messages", messages=self.prompt),
            record,
            self._encoder.format.system_prompt,
            wrap_tools="conversations" in record,
        )
        if not self._schemas:
            return request
        if request.tools and request.tools != self._schemas:
            self._encoder.notes.warn(
                "tools-of-rows",
                f"{self._origin} has a tools field, which is not used. The model is shown the tools"
                " that it can call: those of the settings tools and environment.",
            )
        return replace(request, tools=self._schemas)

    def _check_tools(self, request: Content) -> None:
        """Refuse a template that hides the tools, and warn of one whose calls cannot be read."""
        if not request.messages:
            fix = "Give the prompt as messages."
            if not self._encoder.format.has_template:
                fix = "Set chat_template to chatml or to a Jinja file, or use an instruct model."
            raise RecordError(f"tools need a chat template, but this prompt gets none. {fix}")
        render = self._encoder.format.renderer(request.tools, request.template_kwargs)
        chat, text = render.accepted(request.messages)
        for notice in lost_tool_parts(render, chat, text):
            if isinstance(notice, LostToTemplate):
                raise TemplateError(f"{self._origin}: {notice.about('this run')}")
        if not _has_readable_calls(render):
            self._encoder.notes.warn(
                "calls-unreadable",
                "The chat template writes tool calls in a form that mlxtune cannot read, so a model"
                " that follows it will call no tool. chat_template: chatml avoids that.",
            )


def _has_readable_calls(render: Renderer) -> bool:
    """Tell whether a call is read back from the template's text. One that writes none passes."""
    call = {"name": "sample_call", "arguments": {"text": "sample"}}
    answer = turn("assistant", "") | {"tool_calls": [{"type": "function", "function": call}]}
    try:
        text = render.accepted([turn("user", "~request~"), answer])[1].partition("~request~")[2]
    except RecordError:
        return True
    turns = [part for part in render.template.stop.split(text) if "sample_call" in part]
    return not turns or call in map(vars, parse_reply(turns[0]).calls)


def _with_observation(prompt: str | Chat, observation: str | None) -> str | Chat:
    """Join the observation to the prompt's last message with nothing between them, as TRL does."""
    if not observation:
        return prompt
    if isinstance(prompt, str):
        return prompt + observation
    *earlier, last = prompt
    return [*earlier, last | {"content": last["content"] + observation}]
