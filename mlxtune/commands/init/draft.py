"""A config in the making."""

from typing import Any

from mlxtune.config import Config, load_config
from mlxtune.config.remembered import remembered
from mlxtune.config.sources import RIVALS
from mlxtune.config.yaml_file import yaml_line


class Draft:
    """The settings that the user has given, and those that are chosen, each with its reason."""

    def __init__(self, given: Config) -> None:
        self._given = given.model_dump(mode="json", exclude_unset=True)
        self._given.setdefault("adapter_path", given.adapter_path)
        self._chosen: dict[str, tuple[Any, str]] = {}

    def is_given(self, key: str) -> bool:
        return bool(self._given.keys() & {key, RIVALS.get(key)})

    def choose(self, key: str, value: Any, reason: str) -> None:
        """It has no effect on a setting that is given."""
        if not self.is_given(key):
            self._chosen[key] = value, reason

    def config(self, **changes: Any) -> Config:
        """As a run would read it. `changes` stand in for what is neither given nor chosen."""
        chosen = {key: value for key, (value, _) in self._chosen.items()}
        return remembered(load_config(load_config(changes | chosen | self._given)))

    def text(self) -> str:
        lines = ["# mlxtune lora --help explains every setting. Paths start where you run it."]
        lines += (yaml_line(key, value) for key, value in self._given.items())
        lines.append("")
        lines += (f"{yaml_line(k, value):<23} # {why}" for k, (value, why) in self._chosen.items())
        return "\n".join(lines) + "\n"
