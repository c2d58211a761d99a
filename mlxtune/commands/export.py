"""Check what is asked, and write it so that a refusal or a failure leaves nothing behind."""

import argparse
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx.core as mx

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
from mlxtune.exporting.rounding import Survival
from mlxtune.exporting.staging import staged
from mlxtune.exporting.trained import Trained

log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    output = Path(arguments.output).expanduser()
    precision = Precision(
        arguments.dtype,
        arguments.quantize or bool(arguments.q_bits or arguments.q_group_size),
        arguments.q_bits,
        arguments.q_group_size,
    )
    if arguments.format != "merged" and (precision.dtype or precision.quantize):
        raise InputError("--dtype and --quantize are for --format merged. Leave them out.")
    is_gguf = arguments.format == "gguf"
    trained = Trained.open(
        Path(arguments.run).expanduser(), arguments.model, arguments.trust_remote_code
    )
    places = [output, *(_beside(output, trained) if is_gguf else [])]
    for place in places:
        if os.path.lexists(place) and (is_gguf or not _is_empty_folder(place)):
            raise InputError(f"--output: {place} {_what_is_at(place, trained)}. Name a new place.")

    writers: dict[str, Callable[[Trained], Callable[[Path], Survival | None]]] = {
        "merged": partial(merged_writer, precision=precision),
        "peft": peft_writer,
        "gguf": gguf_writer,
    }
    write = writers[arguments.format](trained)
    for_ollama = modelfile(trained, output.name, arguments.base_gguf) if is_gguf else None
    try:
        with staged(output.resolve()) as draft:
            with limits.holding(mx.set_cache_limit, 0):
                survival = write(draft)
                mx.synchronize()  # Metal may report a failure only now.
            findings = (
                _judge(trained, draft, survival, precision, arguments.no_eval) if survival else []
            )
            card = model_card(
                trained, arguments.format, output.stem if is_gguf else output.name, findings
            )
            texts = {draft / "README.md": card}
            if for_ollama:
                beside = (draft.with_name(place.name) for place in places[1:])
                texts = dict(zip(beside, (for_ollama, card, trained.template or ""), strict=False))
            for path, text in texts.items():
                path.write_text(text, "utf-8")
    except (OSError, RuntimeError) as error:  # MLX reports a failed write as the latter.
        if failure := failures.recognize(error):
            raise MlxtuneError(f"Nothing was written: {failure.what}. {failure.remedy}") from None
        raise MlxtuneError(
            f"{output} could not be written: {first_line(error)}. Make room on the disk, or choose"
            " another place."
        ) from None
    log.info("Wrote %s.", ", ".join(map(str, places)))


def _is_empty_folder(place: Path) -> bool:
    return place.is_dir() and all(map(is_sidecar, place.iterdir()))


def _what_is_at(place: Path, trained: Trained) -> str:
    sources = {"base model": trained.files.folder, "run": trained.stored.path}
    for name, source in sources.items():
        if source.resolve().is_relative_to(place.resolve()):
            return f"holds the {name} that is being exported"
    return "exists already, and an export never overwrites anything"


def _beside(adapter: Path, trained: Trained) -> list[Path]:
    """Where a GGUF file's Modelfile, model card and any chat template for llama.cpp go."""
    usual, own = adapter.parent / "Modelfile", adapter.parent / f"{adapter.name}.Modelfile"
    is_taken = os.path.lexists(usual) or usual == adapter
    places = [own if is_taken else usual, adapter.parent / f"{adapter.name}.md"]
    return [*places, adapter.parent / f"{adapter.name}.jinja"] if trained.template else places


def _judge(
    trained: Trained, merged: Path, survival: Survival, precision: Precision, skip: bool
) -> list[str]:
    """Say what is left of the tuning: by the loss if possible, and else by the weights alone."""
    by_loss = None if skip else held_out.findings(trained, merged, precision.remedy)
    findings = [*survival.findings(), *(by_loss or [])]
    for finding in findings:
        log.info("%s", finding)
    if not by_loss and survival.is_poor:
        log.warning("The model may seem to forget its tuning. If so, try %s.", precision.remedy)
    return findings
