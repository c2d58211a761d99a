"""Write docs/settings.md from the settings' definitions: python scripts/settings_page.py"""

from pathlib import Path

from mlxtune.config.flags import choices, default_text, groups

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
INTRODUCTION = """\
# Commands and settings

<!-- Written by scripts/settings_page.py. Change it, or the settings in mlxtune/config, instead. -->

| `mlxtune` | Does |
|---|---|
| [`init`](training.md#a-first-config) | Writes a config for a model, your data and this machine |
| [`questions`](documents.md) | Has a model write questions and answers about your documents |
| [`data`](data.md) | Shows exactly what will be trained on |
| [`plan`](memory.md#the-plan) | Says whether and how a run fits in memory |
| [`lora`](training.md), or `train` | Trains or tests an adapter |
| [`sweep`](training.md#sweeps) | Tries several settings, and finishes the best |
| [`report`](training.md#the-report) | Shows runs in a web page |
| [`eval`](evaluating.md#comparing-with-the-base-model) | Compares runs with their base model |
| [`chat`](evaluating.md#chat) | Talks to the tuned model |
| [`predict`](predicting.md) | Answers every row of a file |
| [`export`](export.md) | Writes the result for other tools |
| [`cache`](memory.md#the-cache-folder) | Shows or deletes what is kept on disk between runs |
| [`bench-checkpointing`](memory.md#comparing-with-mlx-lm-on-your-model) | Compares with mlx-lm |
| [`doctor`](troubleshooting.md#checking-your-mac) | Checks that mlxtune works on this machine |

`mlxtune COMMAND --help` lists a command's own flags.

The settings below are the keys of a config, which is a YAML file. Each is also a flag, with
dashes, which wins over the file: `--batch-size 2`, `--no-grad-checkpoint`,
`--lora-parameters '{rank: 16}'`. Paths are relative to the working directory. Sizes take a unit,
such as `12GB` or `800MiB`. A config may be 256 KiB, hold 20,000 values and be nested 20 levels
deep. [Other spellings](moving-from-mlx-lm.md#configs) are understood too.
"""


def table_row(name, field):
    """Describe one setting, and list its choices unless its description names them all."""
    default = "" if field.default is None else f"`{default_text(field)}`"
    meaning = field.description
    values = [f"`{choice}`" for choice in choices(field.annotation)]
    if any(value not in meaning for value in values):
        meaning += f" One of {', '.join(values)}."
    return f"| `{name}` | {default} | {meaning} |"


def page():
    lines = [INTRODUCTION]
    for title, fields in groups().items():
        lines += [f"## {title.capitalize()}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [table_row(name, field) for name, field in fields.items()]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
