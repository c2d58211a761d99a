"""An Ollama Modelfile. Ollama's templates are Go's, so ours is worked out from sample chats."""

import json
import logging
import re
from collections.abc import Callable

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import Chat, Content
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.splits import without_rows
from mlxtune.exporting.trained import Trained
from mlxtune.text import one_line, printable

log = logging.getLogger(__name__)

_MARK = "MLXTUNE{}MARK"
_TEMPLATE = (
    "{{ if .System }}<before system>{{ .System }}<after system>{{ else }}<start>{{ end }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}<end>{{ else }}<after user>{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}<after answer>{{ end }}'
    "{{ end }}{{ end }}"
)


def modelfile(trained: Trained, adapter: str, base: str) -> str:
    """`adapter` is the name of the file beside it. `base` is a GGUF file or a model of Ollama's."""
    name = printable(one_line(trained.files.name))
    lines = [f"# FROM has to name {name}, as a GGUF file or as one of Ollama's models."]
    lines += [f"FROM {_quoted(base)}", f"ADAPTER {_quoted(f'./{adapter}')}"]
    if not trained.files.has_tokenizer:
        return "\n".join(lines) + "\n"
    encoder = without_rows(trained.shape, trained.files).encoder
    if template := _template(encoder) if encoder.format.has_template else "{{ .Prompt }}":
        lines.append(f'TEMPLATE """{template}"""')
    else:
        log.warning(
            "The chat template could not be translated for Ollama, so it will use that of the model"
            " in FROM. Compare the two, and add a TEMPLATE to the Modelfile if they differ."
        )
    stops = (encoder.tokenizer.decode(stop) for stop in encoder.stops)
    return "\n".join([*lines, *(f"PARAMETER stop {_quoted(stop)}" for stop in stops)]) + "\n"


def _template(encoder: Encoder) -> str | None:
    """None unless a longer chat, too, is just these pieces with the messages between them."""

    def render(chat: Chat) -> str:  # llama.cpp adds the first token itself.
        text = encoder.prompt_text(Content("messages", messages=chat))
        return (
            text.removeprefix(encoder.tokenizer.bos_token or "")
            if encoder.format.adds_bos
            else text
        )

    system_prompt = encoder.format.system_prompt
    own = [{"role": "system", "content": system_prompt}] if system_prompt else []
    try:
        start, after_user, after_answer, end = _pieces(render, own, "user", "assistant", "user")
        longer = _pieces(render, own, *["user", "assistant"] * 2, "user")
        if longer != [start, *[after_user, after_answer] * 2, end]:
            return None
    except (RecordError, ValueError):
        return None
    try:
        before_system, after_system, _ = _pieces(render, [], "system", "user")
    except (RecordError, ValueError):  # This template has no place for a system message.
        before_system, after_system = start, "\n\n"
    pieces = {"start": start, "end": end, "after user": after_user, "after answer": after_answer}
    pieces |= {"before system": before_system, "after system": after_system}
    return re.sub(r"<([a-z ]+)>", lambda match: _literal(pieces[match[1]]), _TEMPLATE)


def _pieces(render: Callable[[Chat], str], start: Chat, *roles: str) -> list[str]:
    """The text around messages of these roles."""
    chat = [{"role": role, "content": _MARK.format(n)} for n, role in enumerate(roles)]
    return re.split(_MARK.format(r"\d"), render(start + chat))


def _literal(text: str) -> str:
    """Text that would mean something to Go or to the Modelfile becomes a string constant."""
    is_plain = printable(text) == text and not re.search(r'["{}]', text)
    return text if is_plain else "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _quoted(text: str) -> str:
    """A Modelfile has no escapes, so what it cannot hold is spelled out and no longer matches."""
    return '"' + printable(one_line(text)).replace('"', "\\x22") + '"'
