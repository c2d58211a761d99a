"""An Ollama Modelfile. Ollama's templates are Go's, so ours is worked out from sample chats.

Recent versions use the GGUF file's own template instead where that can do more, such as call tools.
"""

import json
import re
from typing import NamedTuple

from mlxtune import notices
from mlxtune.data.encode.forms import Chat
from mlxtune.data.encode.messages import turn
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.errors import InputError
from mlxtune.exporting.prompting import gguf_template, render
from mlxtune.exporting.trained import Trained

_MESSAGE = "MLXTUNEMESSAGEMARK"
_SYSTEM = "MLXTUNESYSTEMMARK"
_TEMPLATE = (
    "{{ $first := true }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}<before>{{ .Content }}<after>{{ $first = false }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ end }}{{ end }}'
)
# Ollama would sample at 0.8, and some versions penalize every token that is in the prompt.
_AS_CHAT_SAMPLES = ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]


class _Frame(NamedTuple):
    """The texts that a template puts around a user's messages. Answers stand between them."""

    before_only: str
    before_first: str
    before_middle: str
    before_last: str
    after_earlier: str
    after_last: str


def modelfile(trained: Trained, file_name: str) -> str:
    """Return the text of a Modelfile for the whole model in the GGUF file beside it."""
    source = _quoted(f"./{file_name}")
    if source is None:
        raise InputError(f"--output: a Modelfile cannot name {file_name!r}. Choose a plainer name.")
    lines = [f"FROM {source}"]
    if prompt_format := trained.prompt_format:
        lines += _prompting(trained, prompt_format)
        stops = [_quoted(prompt_format.tokenizer.decode(stop)) for stop in prompt_format.stops]
        lines += [f"PARAMETER stop {stop}" for stop in stops if stop]
    return "\n".join([*lines, *_AS_CHAT_SAMPLES]) + "\n"


def _prompting(trained: Trained, prompt_format: PromptFormat) -> list[str]:
    """Return the lines that make Ollama prompt as training did, and warn where none can."""
    if trained.files.config["model_type"].startswith("gemma4"):
        if prompt_format.source or prompt_format.variables or not prompt_format.has_template:
            notices.warn(
                "ollama-own-format",
                "Ollama prompts Gemma 4 in a built-in format, and ignores this run's chat template"
                " and its variables. llama-server follows them. To turn off thinking in Ollama,"
                " pass --think=false.",
            )
        return _system(prompt_format)
    if not prompt_format.has_template:
        return ['TEMPLATE """{{ .Prompt }}"""']
    if template := _template(prompt_format, gguf_template(prompt_format, trained.template)):
        return [f'TEMPLATE """{template}"""']
    notices.warn(
        "template-not-translated",
        "The chat template could not be translated for the Modelfile. Ollama 0.30 and later read it"
        " from the GGUF file. For an earlier version, add a TEMPLATE to the Modelfile.",
    )
    return _system(prompt_format)


def _system(prompt_format: PromptFormat) -> list[str]:
    """Return the line that gives the system prompt to a template which is not ours."""
    if not prompt_format.system_prompt:
        return []
    if quoted := _quoted(prompt_format.system_prompt):
        return [f"SYSTEM {quoted}"]
    notices.warn(
        "system-not-in-modelfile",
        "The system prompt has characters that a Modelfile cannot hold. In Ollama, send it as a"
        " system message.",
    )
    return []


def _template(prompt_format: PromptFormat, jinja: str | None) -> str | None:
    """Translate a chat template into Go, or return None if it does more than frame messages."""
    usual = _frame(prompt_format, jinja, [])
    if usual is None:
        return None
    with_system = _frame(prompt_format, jinja, [turn("system", _SYSTEM)])
    if with_system is None or _SYSTEM not in with_system.before_only:  # It has no place for one.
        with_system = usual._replace(
            before_only=f"{usual.before_only}{_SYSTEM}\n\n",
            before_first=f"{usual.before_first}{_SYSTEM}\n\n",
        )
    texts = []
    for given, default in zip(with_system, usual, strict=True):
        filled = "{{ $.System }}".join(map(_literal, given.split(_SYSTEM)))
        texts.append(_either("$.System", filled, _literal(default)))
    frame = _Frame(*texts)
    pieces = {
        "before": _either(
            "$first",
            _either("$last", frame.before_only, frame.before_first),
            _either("$last", frame.before_last, frame.before_middle),
        ),
        "after": _either("$last", frame.after_last, frame.after_earlier),
    }
    return re.sub(r"<(before|after)>", lambda match: pieces[match[1]], _TEMPLATE)


def _frame(prompt_format: PromptFormat, jinja: str | None, start: Chat) -> _Frame | None:
    """Return the frame of chats that begin with `start`, if it is the same at any length."""

    def pieces(answers: int) -> list[str]:
        roles = ["user", "assistant"] * answers + ["user"]
        text = render(prompt_format, jinja, start + [turn(role, _MESSAGE) for role in roles]) or ""
        if prompt_format.adds_bos:  # Ollama adds the first token itself.
            text = text.removeprefix(prompt_format.tokenizer.bos_token)
        return text.split(_MESSAGE)

    try:
        before_only, after_last = pieces(0)
        before_first, after_earlier, before_middle, _, before_last, _ = pieces(2)
    except ValueError:  # The template rejects the chat, or leaves out messages.
        return None
    for answers in (1, 2, 3):
        middle = [after_earlier, before_middle] * (answers - 1)
        if pieces(answers) != [before_first, *middle, after_earlier, before_last, after_last]:
            return None
    return _Frame(before_only, before_first, before_middle, before_last, after_earlier, after_last)


def _either(condition: str, if_true: str, if_false: str) -> str:
    if if_true == if_false:
        return if_true
    return "{{ if " + condition + " }}" + if_true + "{{ else }}" + if_false + "{{ end }}"


def _literal(text: str) -> str:
    """Make a string constant of text that would mean something to Go or to the Modelfile."""
    if _is_kept(text) and not re.search(r'["{}]', text):
        return text
    escaped = "".join(
        character if character.isprintable() else f"\\U{ord(character):08x}"
        for character in json.dumps(text, ensure_ascii=False)
    )
    return "{{ " + escaped + " }}"


def _quoted(text: str) -> str | None:
    """Put a text in quotes, or return None if it cannot be. A Modelfile has no escapes."""
    if not _is_kept(text) or '"""' in text:
        return None
    return f'"""{text}"""' if re.search(r'["\n]', text) else f'"{text}"'


def _is_kept(text: str) -> bool:
    """Tell whether Ollama reads a text whole. It drops other characters that do not print."""
    return all(character.isprintable() or character in "\n\t" for character in text)
