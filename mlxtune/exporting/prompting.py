"""Write a run's prompt format into a model's files, so that other programs need no flag for it."""

import json
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.data.encode.messages import turn
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.data.encode.template import own_template

_JOIN = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
_BOS = "{% if bos_token %}{{ bos_token }}{% endif %}"
_THINKING = "enable_thinking"


def standalone_template(prompt_format: PromptFormat) -> str | None:
    """Return a chat template that gives training's prompts, or None if the model's own does."""
    tokenizer = prompt_format.tokenizer
    if prompt_format.is_turned_off and tokenizer.has_chat_template:
        return _BOS + _JOIN if prompt_format.adds_bos else _JOIN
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
    if prompt_format.adds_bos and sample and not sample.startswith(tokenizer.bos_token):
        lines.append(_BOS)  # Training adds it, and programs that apply a template do not.
    if not lines and not prompt_format.source:
        return None
    return "\n".join([*lines, source])  # Chat templates drop the line break after a tag.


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
