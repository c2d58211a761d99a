"""What every group of settings is built from."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """A group of settings that cannot be changed, and that refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True
    )


def setting(default: Any, meaning: str, **limits: Any) -> Any:
    """Define a setting, with a `meaning` for `--help` and the manual, and pydantic's `limits`."""
    return Field(default, description=meaning, **limits)
