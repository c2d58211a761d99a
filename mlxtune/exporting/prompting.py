"""Write a run's prompt format into a model's files, so that other programs need no flag for it."""

import json
import re
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.data.encode.forms import Chat
from mlxtune.data.encode.messages import turn
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.data.encode.template import own_template

_JOIN = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
_BOS = "{% if bos_token %}{{ bos_token }}{% endif %}"
_BOS_AND_SPACE = "{% if bos_token %}{{ bos_token + ' ' }}{% endif %}"
_THINKING = "enable_thinking"


def standalone_template(prompt_format: PromptFormat) -> str | None:
    """Return a chat template that gives training's prompts, or None if the model's own does."""
    tokenizer = prompt_format.tokenizer
    if prompt_format.is_turned_off and tokenizer.has_chat_template:
        return _opening(prompt_format, "request") + _JOIN
    if not prompt_format.has_template:
        return None
    source = prompt_format.source or own_template(tokenizer)
    if not source:
        if prompt_format.system_prompt or prompt_format.variables:
            notices.warn(
                "template-is-code",
                "This model's chat template is Python code, which an export cannot change. Pass"
                " the run's system_prompt and chat_template_kwargs wherever you use the model.",
            )
        return None
    lines = [*_variables(prompt_format, source), *_system_prompt(prompt_format)]
    sample = prompt_format.renderer().attempt([turn("user", "request")], prompt=True)
    if sample and (opening := _opening(prompt_format, sample)):
        lines.append(opening)
    if not lines and not prompt_format.source:
        return None
    return "\n".join([*lines, source])  # Chat templates drop the line break after a tag.


def gguf_template(prompt_format: PromptFormat, standalone: str | None) -> str | None:
    """Return the chat template for a GGUF file, given the run's `standalone_template`.

    A run without a template gets one that joins the messages, or llama.cpp would assume ChatML.
    """
    if not prompt_format.has_template:
        return _JOIN
    tokenizer = prompt_format.tokenizer
    source = standalone or own_template(tokenizer)
    if not source:
        notices.warn(
            "gguf-without-template",
            "This model's chat template is Python code, which a GGUF file cannot hold. Give the"
            " program that loads the file a Jinja template, or use --format merged.",
        )
        return None
    # llama.cpp gives a template only these two tokens, and makes them up if the model has none.
    tokens = {"bos_token": "", "eos_token": ""} | tokenizer.special_tokens_map
    lines = []
    for name, text in tokens.items():
        is_given = name in ("bos_token", "eos_token") and text
        if not is_given and re.search(rf"\b{re.escape(name)}\b", source):
            lines.append(_set(name, text))
    return "\n".join([*lines, source])


def render(prompt_format: PromptFormat, template: str | None, chat: Chat) -> str | None:
    """Return the prompt that an exported template makes of a chat, or None if it rejects it."""
    if template is None:
        return None
    try:
        return prompt_format.tokenizer._tokenizer.apply_chat_template(
            chat, chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except Exception:  # A template is a program, and may raise anything.
        return None


def sample_prompt(prompt_format: PromptFormat, template: str | None) -> str:
    """Return a prompt that has all of an exported template's usual markers."""
    chat = [turn("user", "request"), turn("assistant", "answer"), turn("user", "request")]
    return render(prompt_format, template, chat) or "request"


def write_template(folder: Path, template: str) -> None:
    """Replace the chat template in each of the files where a program may look for it."""
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    (folder / "chat_template.json").unlink(missing_ok=True)
    path = folder / "tokenizer_config.json"
    if path.exists():
        settings = json.loads(path.read_bytes())
        settings.pop("chat_template_type", None)  # mlx-lm would prefer the one that it names.
        dump_json(path, settings | {"chat_template": template})


def write_stop_tokens(folder: Path, prompt_format: PromptFormat) -> None:
    """List every token that ends an answer as an end token."""
    stops = sorted(stop[0] for stop in prompt_format.stops if len(stop) == 1)
    for path in (folder / "config.json", folder / "generation_config.json"):
        if not path.exists():
            continue
        settings = json.loads(path.read_bytes())
        if settings is None:
            continue
        listed = settings.get("eos_token_id")
        if isinstance(listed, int):
            listed = [listed]
        elif not listed:
            listed = []
        missing = [stop for stop in stops if stop not in listed]
        if missing:
            dump_json(path, settings | {"eos_token_id": [*listed, *missing]})


def dump_json(path: Path, value: Any) -> None:
    """Write readable JSON in place. An export is moved only once all its files are whole."""
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _opening(prompt_format: PromptFormat, prompt: str) -> str:
    """Return Jinja for the first token, if training adds it. Programs with a template do not."""
    tokenizer = prompt_format.tokenizer
    if not prompt_format.adds_bos or prompt.startswith(tokenizer.bos_token):
        return ""
    # SentencePiece puts a space before a text, but not if the text starts with a special token.
    trained = [tokenizer.bos_token_id, *tokenizer.encode(prompt, add_special_tokens=False)]
    joined, spaced = (
        tokenizer.encode(tokenizer.bos_token + gap + prompt, add_special_tokens=False)
        for gap in ("", " ")
    )
    return _BOS_AND_SPACE if spaced == trained != joined else _BOS


def _variables(prompt_format: PromptFormat, source: str) -> list[str]:
    """Return Jinja that gives each variable the value that it had in training."""
    read = prompt_format.template.variables_read(None) or set()
    read |= prompt_format.template.variables_read([]) or set()
    defaults = {name: value for name, value in prompt_format.variables.items() if name in read}
    lines = []
    if _THINKING in defaults:  # mlx-lm passes a value of its own, even if its user does not.
        lines.append(_set(_THINKING, defaults.pop(_THINKING)))
    elif _THINKING in read and _needs_thinking_set(prompt_format, source):
        defaults[_THINKING] = prompt_format.tokenizer.has_thinking
    for name, value in defaults.items():
        lines.append(f"{{% if {name} is not defined %}}{_set(name, value)}{{% endif %}}")
    return lines


def _needs_thinking_set(prompt_format: PromptFormat, source: str) -> bool:
    """Tell whether the prompt changes if `enable_thinking` is left undefined.

    Training gives the variable mlx-lm's default, and transformers leaves it undefined.
    """
    asked = [turn("user", "request")]
    try:
        unset = prompt_format.tokenizer._tokenizer.apply_chat_template(
            asked,
            chat_template=source,
            add_generation_prompt=True,
            tokenize=False,
            **prompt_format.variables,
        )
    except Exception:  # A template is a program, and may raise anything.
        return True
    return unset != prompt_format.renderer().attempt(asked, prompt=True)


def _system_prompt(prompt_format: PromptFormat) -> list[str]:
    """Return Jinja that adds the run's system prompt to a chat that has none."""
    text = prompt_format.system_prompt
    if not text:
        return []
    content = [{"type": "text", "text": text}] if prompt_format.template.wants_parts else text
    message = _literal({"role": "system", "content": content})
    return [
        "{% if messages[0]['role'] not in ['system', 'developer'] %}"
        f"{{% set messages = [{message}] + messages %}}{{% endif %}}"
    ]


def _set(name: str, value: Any) -> str:
    return f"{{% set {name} = {_literal(value)} %}}"


def _literal(value: Any) -> str:
    """Return Jinja for a value, in which any text stays text."""
    if isinstance(value, dict):
        entries = [f"{_literal(key)}: {_literal(item)}" for key, item in value.items()]
        return "{ " + ", ".join(entries) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
