"""Lead the user from a folder of documents to a model that knows them."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.config.flags import flag_of
from mlxtune.data_files import only_set
from mlxtune.documents.folder import is_documents
from mlxtune.errors import InputError

# What `mlxtune questions` needs to know to load the same model.
_OF_THE_MODEL = ("model", "revision", "q_bits", "memory_budget")


def documents_in(given: Config) -> Path | None:
    """Return what `data` names if that is documents and nothing else, and a model is named too."""
    if "model" not in given.model_fields_set or not given.names_data or given.hf_dataset:
        return None
    paths = [Path(entry.path) for entry in given.data_sets]
    return paths[0] if len(paths) == 1 and is_documents(paths[0]) else None


def steps(documents: Path, given: Config, init_flags: Sequence[str], config_file: Path) -> str:
    """List the commands up to `chat`. `init_flags` are those that the user gave beside the data."""
    questions = _word(_questions_file(documents))
    trust = ["--trust-remote-code"] if given.trust_remote_code else []
    run = _word(given.adapter_path)
    commands = {
        "Have the model write questions and answers, which you can then read and correct:": (
            _questions_command(documents, given)
        ),
        "Write a config for them:": ["init", *init_flags, "--data", questions],
        "Train:": ["lora", "-c", _word(config_file)],
        "See what it has learned, and what it has lost:": ["eval", run, *trust],
        "Talk to it:": ["chat", run, *trust],
    }
    lines = [f"{_why(documents)} So there is no config yet. These are the steps:"]
    for number, (purpose, words) in enumerate(commands.items(), 1):
        lines.append(f"\n{number}. {purpose}\n   mlxtune {shlex.join(words)}")
    return "\n".join(lines)


def needs_questions(documents: Path, given: Config) -> InputError:
    """Return the error for a program, which expects a config."""
    command = shlex.join(_questions_command(documents, given))
    return InputError(
        f"{_why(documents)} Write those first:\n  mlxtune {command}\nThen call init with"
        f" data={str(_questions_file(documents))!r}, and go on with train, evaluate and load."
    )


def mention_questions_for_text_files(given: Config) -> None:
    """Point to the other reading of a folder of `.txt` files, whose lines are taken as rows."""
    if not given.names_data or given.hf_dataset:
        return
    for folder in (Path(entry.path) for entry in given.data_sets):
        if folder.is_dir() and {file.suffix.lower() for file in only_set(folder)} == {".txt"}:
            notices.warn(
                "text-files-are-rows",
                f"Each line of the .txt files in {folder} is a row. If they are documents that the"
                " model should answer questions about, write such questions and run init on those:"
                f"\n  mlxtune {shlex.join(_questions_command(folder, given))}",
            )


def _why(documents: Path) -> str:
    return f"{documents} holds documents, which a model learns from questions about them."


def _questions_command(documents: Path, given: Config) -> list[str]:
    words = ["questions"]
    for key in _OF_THE_MODEL:
        if key in given.model_fields_set and (value := getattr(given, key)) is not None:
            words += [flag_of(key), _word(value)]
    if given.trust_remote_code:
        words.append("--trust-remote-code")
    return [*words, "--data", _word(documents), "--output", _word(_questions_file(documents))]


def _questions_file(documents: Path) -> Path:
    """Choose a place outside the folder, which a file of rows would turn into a data set."""
    folder = documents.resolve()
    if Path.cwd().is_relative_to(folder):
        return folder.parent / f"{folder.name}-questions.jsonl"
    return Path("questions.jsonl")


def _word(value: object) -> str:
    """Write a value so that it is not taken for a flag, as a path that starts with a dash is."""
    return f"./{value}" if str(value).startswith("-") else str(value)
