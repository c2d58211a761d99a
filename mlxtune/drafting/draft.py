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
        self._rows = given.given_rows
        self._chosen: dict[str, tuple[Any, str]] = {}

    def is_given(self, key: str) -> bool:
        """Tell whether the user has set this key, or another that decides the same thing."""
        return bool(self._given.keys() & {key, RIVALS.get(key)})

    def choose(self, key: str, value: Any, reason: str) -> None:
        """Choose a setting's value, unless it is given or has been chosen."""
        if not self.is_given(key):
            self._chosen.setdefault(key, (value, reason))

    def revise(self, key: str, value: Any, reason: str) -> None:
        """Replace a setting's value, whether it was given or chosen."""
        self._given.pop(key, None)
        self._chosen[key] = value, reason

    def as_written(self, **defaults: Any) -> Config:
        """Return the config as its file has it. `defaults` stand in for what it lacks."""
        chosen = {key: value for key, (value, _) in self._chosen.items()}
        return load_config(defaults | chosen | self._given).with_rows(self._rows)

    def config(self, **defaults: Any) -> Config:
        """Read the draft as a run would. `defaults` stand in for what is not given or chosen."""
        return remembered(self.as_written(**defaults))

    def text(self) -> str:
        """Return the config file: the given settings, and then the chosen ones with reasons."""
        lines = ["# mlxtune lora --help explains every setting. Paths start where you run it."]
        for key, value in self._given.items():
            lines.append(yaml_line(key, value))
        return "\n".join([*lines, "", self.choices()]) + "\n"

    def choices(self) -> str:
        """Return a line of YAML for each chosen setting, with its reason."""
        return "\n".join(
            f"{yaml_line(key, value):<23} # {reason}"
            for key, (value, reason) in self._chosen.items()
        )
