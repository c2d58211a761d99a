"""`mlxtune export`: write a run's result for other tools. A failure leaves nothing behind."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx

from mlxtune import notices
from mlxtune.atomic import is_sidecar
from mlxtune.device import failures, limits
from mlxtune.errors import InputError, MlxtuneError, first_line
from mlxtune.exporting import held_out
from mlxtune.exporting.card import model_card
from mlxtune.exporting.gguf_adapter import gguf_writer
from mlxtune.exporting.merged import merged_writer
from mlxtune.exporting.modelfile import modelfile
from mlxtune.exporting.peft_adapter import peft_writer
from mlxtune.exporting.precision import Precision
from mlxtune.exporting.rounding import UpdateRetention
from mlxtune.exporting.staging import staged
from mlxtune.exporting.trained import Trained

Writer = Callable[[Path], UpdateRetention | None]
"""Writes weights to a path. A merge returns how much of the tuning has survived rounding."""


def run(arguments: argparse.Namespace) -> None:
    """Check what is asked, and write it."""
    output = Path(arguments.output).expanduser()
    precision = _precision(arguments)
    trained = Trained.open(
        Path(arguments.run).expanduser(), arguments.model, arguments.trust_remote_code
    )
    if arguments.format == "gguf":
        written = _export_gguf(trained, output, arguments.base_gguf)
    else:
        _export_folder(trained, output, precision, arguments)
        written = [output]
    notices.inform("exported", f"Wrote {', '.join(map(str, written))}.")


def _precision(arguments: argparse.Namespace) -> Precision:
    quantize = arguments.quantize or bool(arguments.q_bits or arguments.q_group_size)
    if arguments.format != "merged" and (arguments.dtype or quantize):
        raise InputError("--dtype and --quantize are for --format merged. Leave them out.")
    return Precision(arguments.dtype, quantize, arguments.q_bits, arguments.q_group_size)


def _export_folder(
    trained: Trained, output: Path, precision: Precision, arguments: argparse.Namespace
) -> None:
    """Write a merged model or an adapter for PEFT, with its model card."""
    if not _is_empty_folder(output):
        _check_is_free(output, trained)
    write: Writer
    if arguments.format == "merged":
        write = merged_writer(trained, precision=precision)
    else:
        write = peft_writer(trained)
    with _explaining_failures(output), staged(output.resolve()) as draft:
        survival = _write_weights(write, draft)
        findings = []
        if survival:
            findings = _judge(trained, draft, survival, precision, skips_loss=arguments.no_eval)
        card = model_card(trained, arguments.format, output.name, findings)
        (draft / "README.md").write_text(card, "utf-8")


def _export_gguf(trained: Trained, output: Path, base_gguf: str) -> list[Path]:
    """Write an adapter for llama.cpp and Ollama, and the files beside it. Return their paths."""
    modelfile_path = output.parent / "Modelfile"
    if os.path.lexists(modelfile_path) or modelfile_path == output:
        modelfile_path = output.parent / f"{output.name}.Modelfile"
    card_path = output.parent / f"{output.name}.md"
    template_path = output.parent / f"{output.name}.jinja"
    places = [output, modelfile_path, card_path]
    if trained.template:
        places.append(template_path)
    for place in places:
        _check_is_free(place, trained)

    write = gguf_writer(trained)
    for_ollama = modelfile(trained, output.name, base_gguf)
    with _explaining_failures(output), staged(output.resolve()) as draft:
        _write_weights(write, draft)
        card = model_card(trained, "gguf", output.stem, [])
        draft.with_name(modelfile_path.name).write_text(for_ollama, "utf-8")
        draft.with_name(card_path.name).write_text(card, "utf-8")
        if trained.template:
            draft.with_name(template_path.name).write_text(trained.template, "utf-8")
    return places


def _write_weights(write: Writer, draft: Path) -> UpdateRetention | None:
    with limits.holding(mx.set_cache_limit, 0):
        survival = write(draft)
        mx.synchronize()  # Metal may report a failure only now.
    return survival


@contextmanager
def _explaining_failures(output: Path) -> Iterator[None]:
    """Turn a failure of the disk or the GPU into an error for users."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # MLX reports a failed write as the latter.
        failure = failures.recognize(error)
        if failure:
            raise MlxtuneError(f"Nothing was written: {failure.what}. {failure.remedy}") from None
        raise MlxtuneError(
            f"{output} could not be written: {first_line(error)}. Make room on the disk, or choose"
            " another place."
        ) from None


def _check_is_free(place: Path, trained: Trained) -> None:
    if os.path.lexists(place):
        raise InputError(f"--output: {place} {_what_is_at(place, trained)}. Name a new place.")


def _is_empty_folder(place: Path) -> bool:
    return place.is_dir() and all(map(is_sidecar, place.iterdir()))


def _what_is_at(place: Path, trained: Trained) -> str:
    sources = {"base model": trained.files.folder, "run": trained.stored.path}
    for name, source in sources.items():
        if source.resolve().is_relative_to(place.resolve()):
            return f"holds the {name} that is being exported"
    return "exists already, and an export never overwrites anything"


def _judge(
    trained: Trained,
    merged: Path,
    survival: UpdateRetention,
    precision: Precision,
    skips_loss: bool,
) -> list[str]:
    """Say what is left of the tuning: by the loss if possible, and else by the weights alone."""
    by_loss = None if skips_loss else held_out.findings(trained, merged, precision.remedy)
    findings = [*survival.findings(), *(by_loss or [])]
    for finding in findings:
        notices.inform("merge-finding", finding)
    if not by_loss and survival.is_poor:
        notices.warn(
            "tuning-may-be-lost",
            f"The model may seem to forget its tuning. If so, try {precision.remedy}.",
        )
    return findings
