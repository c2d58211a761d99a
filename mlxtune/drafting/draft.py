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
        """Tell whether the user has set this key, or another that decides the same thing."""
        return bool(self._given.keys() & {key, RIVALS.get(key)})

    def choose(self, key: str, value: Any, reason: str) -> None:
        """Choose a setting's value, unless it is given."""
        if not self.is_given(key):
            self._chosen[key] = value, reason

    def config(self, **defaults: Any) -> Config:
        """Read the draft as a run would. `defaults` stand in for what is not given or chosen."""
        chosen = {key: value for key, (value, _) in self._chosen.items()}
        config = load_config(defaults | chosen | self._given)
        return remembered(load_config(config))

    def text(self) -> str:
        """Return the config file: the given settings, and then the chosen ones with reasons."""
        lines = ["# mlxtune lora --help explains every setting. Paths start where you run it."]
        for key, value in self._given.items():
            lines.append(yaml_line(key, value))
        lines.append("")
        for key, (value, reason) in self._chosen.items():
            lines.append(f"{yaml_line(key, value):<23} # {reason}")
        return "\n".join(lines) + "\n"
