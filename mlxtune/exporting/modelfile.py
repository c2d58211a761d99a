"""An Ollama Modelfile. Ollama's templates are Go's, so ours is worked out from sample chats."""

import json
import re

from mlxtune import notices
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import Chat, Content
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.splits import without_rows
from mlxtune.exporting.trained import Trained
from mlxtune.text import one_line, printable

_MARK = "MLXTUNE{}MARK"
_TEMPLATE = (
    "{{ if .System }}<before system>{{ .System }}<after system>{{ else }}<start>{{ end }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}<end>{{ else }}<after user>{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}<after answer>{{ end }}'
    "{{ end }}{{ end }}"
)


def modelfile(trained: Trained, adapter: str, base: str) -> str:
    """Return the text of a Modelfile.

    `adapter` is the name of the file beside it. `base` is a GGUF file or a model of Ollama's.
    """
    name = printable(one_line(trained.files.name))
    lines = [
        f"# FROM has to name {name}, as a GGUF file or as one of Ollama's models.",
        f"FROM {_quoted(base)}",
        f"ADAPTER {_quoted(f'./{adapter}')}",
    ]
    if not trained.files.has_tokenizer:
        return "\n".join(lines) + "\n"
    encoder = without_rows(trained.config, trained.files).encoder
    template = _template(encoder) if encoder.format.has_template else "{{ .Prompt }}"
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    else:
        notices.warn(
            "template-not-translated",
            "The chat template could not be translated for Ollama, so it will use that of the model"
            " in FROM. Compare the two, and add a TEMPLATE to the Modelfile if they differ.",
        )
    for stop in encoder.stops:
        lines.append(f"PARAMETER stop {_quoted(encoder.tokenizer.decode(stop))}")
    return "\n".join(lines) + "\n"


def _template(encoder: Encoder) -> str | None:
    """Translate the chat template into Go, from the text that it puts around messages.

    The result is None unless a longer chat, too, is just those pieces with messages between them.
    """
    system = []
    if encoder.format.system_prompt:
        system = [{"role": "system", "content": encoder.format.system_prompt}]
    try:
        shorter = _pieces(encoder, system, ["user", "assistant", "user"])
        start, after_user, after_answer, end = shorter
        longer = _pieces(encoder, system, ["user", "assistant", "user", "assistant", "user"])
    except (RecordError, ValueError):
        return None
    if longer != [start, after_user, after_answer, after_user, after_answer, end]:
        return None
    try:
        before_system, after_system, _ = _pieces(encoder, [], ["system", "user"])
    except (RecordError, ValueError):  # This template has no place for a system message.
        before_system, after_system = start, "\n\n"
    pieces = {
        "start": start,
        "before system": before_system,
        "after system": after_system,
        "after user": after_user,
        "after answer": after_answer,
        "end": end,
    }
    return re.sub(r"<([a-z ]+)>", lambda match: _literal(pieces[match[1]]), _TEMPLATE)


def _pieces(encoder: Encoder, start: Chat, roles: list[str]) -> list[str]:
    """Return the texts around messages of these roles, in a prompt that begins with `start`."""
    marked = [{"role": role, "content": _MARK.format(number)} for number, role in enumerate(roles)]
    text = encoder.prompt_text(Content("messages", messages=start + marked))
    if encoder.format.adds_bos:  # llama.cpp adds the first token itself.
        text = text.removeprefix(encoder.tokenizer.bos_token or "")
    return re.split(_MARK.format(r"\d"), text)


def _literal(text: str) -> str:
    """Make a string constant of text that would mean something to Go or to the Modelfile."""
    is_plain = printable(text) == text and not re.search(r'["{}]', text)
    return text if is_plain else "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _quoted(text: str) -> str:
    """Put a text in quotes.

    A Modelfile has no escapes, so what it cannot hold is spelled out and no longer matches.
    """
    return '"' + printable(one_line(text)).replace('"', "\\x22") + '"'
