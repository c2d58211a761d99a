"""`mlxtune predict`: write a file's rows again, each with the tuned model's answer."""

import argparse
import hashlib
import json
from pathlib import Path

from mlxtune import notices
from mlxtune.atomic import replacing, writable
from mlxtune.config import Config
from mlxtune.config.named_code import note_single_answers
from mlxtune.data.row_prompts import RowPrompts, has_images
from mlxtune.data.splits import Splits, without_rows
from mlxtune.device import system
from mlxtune.device.signals import Signals
from mlxtune.errors import InputError, format_list
from mlxtune.model.adapter_files import StoredWeights
from mlxtune.model.files import ModelFiles
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.output.terminal import only_new_warnings
from mlxtune.prediction.answers import AddedColumns
from mlxtune.prediction.input_file import InputFile, digest_of
from mlxtune.prediction.journal import Journal, open_journal
from mlxtune.prediction.predictor import Predictor, check_some_prompt
from mlxtune.prediction.writers import WRITERS, Results
from mlxtune.session.inference import inference_session, settings_for_answering
from mlxtune.text import count, printable


def run(arguments: argparse.Namespace, given: Config) -> None:
    """Answer the rows that have no answer in the journal yet, and then write the output."""
    output = _output_path(arguments.output)
    if "data" not in given.model_fields_set or len(given.data_sets) != 1:
        raise InputError("Name one file with the rows to answer: --data FILE.")
    with only_new_warnings(), Signals(), system.awake():
        config, files = settings_for_answering(arguments.run, given)
        note_single_answers(config)
        source = InputFile(Path(given.data_sets[0].path), config.features)
        if _needs_vision(config, files, source):
            config, files = settings_for_answering(arguments.run, given, vision=True)
        data = without_rows(config, files)
        prompts = RowPrompts(data.encoder, config, source.path.absolute().parent)
        check_some_prompt(source.rows(), prompts)
        added = AddedColumns(source.columns, is_classifier=bool(config.classes))
        sources = _sources(config, files, data, source, arguments.max_tokens)
        with open_journal(output, sources) as journal:
            try:
                if journal.done < source.total:
                    with inference_session(config, files, data) as session:
                        _answer(Predictor(session, prompts, arguments.max_tokens), source, journal)
                _write(output, Results(source, journal, added))
            except BaseException:
                _say_how_to_continue(journal, source)
                raise
            journal.path.unlink()
        added.warn_of_notes()
    print(printable(f"Wrote {count(source.total, 'row')} to {output}."))


def _output_path(name: str) -> Path:
    output = writable("--output", name)
    if output.suffix.lower() not in WRITERS:
        raise InputError(f"--output: {output} should end in one of {format_list(list(WRITERS))}.")
    _check_is_free(output)
    return output


def _check_is_free(output: Path) -> None:
    if output.exists() and (output.stat().st_size or not output.is_file()):
        raise InputError(
            f"--output: {output} exists, and predict overwrites no file. Name another, or move"
            " that one away."
        )


def _needs_vision(config: Config, files: ModelFiles, source: InputFile) -> bool:
    """Tell whether the rows have images for a vision model that was tuned on text alone."""
    if config.vision != "auto" or not files.has_tower:
        return False
    return any(has_images(row.fields, config.features) for row in source.rows())


def _sources(
    config: Config, files: ModelFiles, data: Splits, source: InputFile, max_tokens: int
) -> dict[str, str]:
    """Return a digest of each thing that the answers depend on. The memory budget is none."""
    files.fetch_weights()
    facts = {
        "the data": source.digest,
        "the adapter": digest_of(StoredWeights.open(Path(config.adapter_path)).path),
        "the base model": [files.record().model_dump(), files.q_bits],
        "the prompt format": [data.encoder.format.key, config.image_processor_kwargs],
        "the names of the columns": config.features.model_dump(),
        "the classes": config.classes,
        "--max-seq-length": data.encoder.limit,
        "--max-tokens": max_tokens,
    }
    return {
        name: hashlib.sha256(json.dumps(fact, sort_keys=True).encode()).hexdigest()
        for name, fact in facts.items()
    }


def _answer(predictor: Predictor, source: InputFile, journal: Journal) -> None:
    if journal.done:
        notices.inform(
            notices.PROGRESS, f"Continuing after {journal.done:,} of {source.total:,} rows."
        )
    waiting = (row for row in source.rows() if not journal.has(row.number))
    with ProgressBar("Predicting", "rows", source.total, journal.done) as bar:
        for batch in predictor.batches(waiting):
            source.check_unchanged()
            journal.add(batch)
            bar.update(journal.done)


def _write(output: Path, results: Results) -> None:
    source = results.source
    source.check_unchanged()
    for row, answer in zip(source.rows(), results.journal.answers(), strict=True):
        results.added.count(answer, row.origin)
    with replacing(output) as partial:
        WRITERS[output.suffix.lower()](partial, results)
        source.check_unchanged()
        _check_is_free(output)


def _say_how_to_continue(journal: Journal, source: InputFile) -> None:
    if journal.done:
        notices.warn(
            "progress-saved",
            f"The answers to {journal.done:,} of {source.total:,} rows are saved in {journal.path}."
            " The same command continues from there.",
        )
