"""An Ollama Modelfile. Ollama's templates are Go's, so ours is worked out from sample chats.

Recent versions use the GGUF file's own template instead where that can do more, such as call tools.
"""

import json
import re

from mlxtune import notices
from mlxtune.data.encode.messages import turn
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.errors import InputError
from mlxtune.exporting.prompting import gguf_template, render
from mlxtune.exporting.trained import Trained

_MARK = "MLXTUNE{}MARK"
_TEMPLATE = (
    "{{ if .System }}<before system>{{ .System }}<after system>{{ else }}<start>{{ end }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}<end>{{ else }}<after user>{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}<after answer>{{ end }}'
    "{{ end }}{{ end }}"
)
# Ollama would sample at 0.8, and some versions penalize every token that is in the prompt.
_AS_CHAT_SAMPLES = ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]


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
                " and its variables. llama-server follows them. To turn off thinking in Ollama, pass"
                " --think=false.",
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
    """Translate a chat template into Go, from the text that it puts around messages.

    The result is None unless a longer chat, too, is just those pieces with messages between them.
    """
    shorter = _pieces(prompt_format, jinja, ["user", "assistant", "user"])
    if len(shorter) != 4:
        return None
    start, after_user, after_answer, end = shorter
    single = _pieces(prompt_format, jinja, ["user"])
    longer = _pieces(prompt_format, jinja, ["user", "assistant", "user", "assistant", "user"])
    if single != [start, end]:
        return None
    if longer != [start, after_user, after_answer, after_user, after_answer, end]:
        return None
    with_system = _pieces(prompt_format, jinja, ["system", "user"])
    if len(with_system) != 3:  # This template has no place for a system message.
        with_system = [start, "\n\n"]
    pieces = {
        "start": start,
        "before system": with_system[0],
        "after system": with_system[1],
        "after user": after_user,
        "after answer": after_answer,
        "end": end,
    }
    return re.sub(r"<([a-z ]+)>", lambda match: _literal(pieces[match[1]]), _TEMPLATE)


def _pieces(prompt_format: PromptFormat, jinja: str | None, roles: list[str]) -> list[str]:
    """Return the texts around messages of these roles in a prompt."""
    marked = [turn(role, _MARK.format(number)) for number, role in enumerate(roles)]
    text = render(prompt_format, jinja, marked) or ""
    if prompt_format.adds_bos:  # Ollama adds the first token itself.
        text = text.removeprefix(prompt_format.tokenizer.bos_token)
    return re.split(_MARK.format(r"\d"), text)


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
