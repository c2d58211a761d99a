"""Write docs/settings.md from the settings' definitions: python scripts/settings_page.py"""

from pathlib import Path

from mlxtune.config.flags import choices, default_text, groups

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by scripts/settings_page.py. Change mlxtune/config/schema.py instead. -->

Each key of the YAML file is also a flag, with dashes, which wins over the file:
`--batch-size 2`, `--no-grad-checkpoint`, `--lora-parameters '{rank: 16}'`. Paths are relative to
the working directory. Sizes take a unit, such as `12GB` or `800MiB`. A config may be 256 KiB,
hold 20,000 values and nest 20 deep. [Other spellings](moving-from-mlx-lm.md#configs) are
understood too.
"""


def page():
    lines = [INTRODUCTION]
    for title, fields in groups().items():
        lines += [f"## {title.capitalize()}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, field in fields.items():
            default = "" if field.default is None else f"`{default_text(field)}`"
            unnamed = [c for c in choices(field.annotation) if f"`{c}`" not in field.description]
            values = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
            meaning = field.description + f" One of {values}." * bool(unnamed)
            lines.append(f"| `{name}` | {default} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
