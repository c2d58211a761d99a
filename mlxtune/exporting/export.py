"""Write a run's result for other tools. A failure leaves nothing behind."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx

from mlxtune import notices
from mlxtune.atomic import is_sidecar
from mlxtune.device import failures, limits
from mlxtune.errors import InputError, MlxtuneError, first_line
from mlxtune.exporting import held_out
from mlxtune.exporting.card import model_card
from mlxtune.exporting.gguf_adapter import gguf_adapter_writer
from mlxtune.exporting.gguf_model import GgufModel
from mlxtune.exporting.merged import merged_writer
from mlxtune.exporting.modelfile import modelfile
from mlxtune.exporting.next_steps import next_steps
from mlxtune.exporting.peft_adapter import peft_writer
from mlxtune.exporting.precision import Precision
from mlxtune.exporting.rounding import UpdateRetention
from mlxtune.exporting.staging import staged
from mlxtune.exporting.trained import Trained

_FORMATS = "gguf", "merged", "peft", "gguf-adapter"


def export(  # noqa: PLR0913  (one argument for each flag)
    run: str | os.PathLike[str],
    *,
    format: str,
    output: str | os.PathLike[str],
    model: str | None = None,
    dtype: str | None = None,
    quantize: bool = False,
    q_bits: int | None = None,
    q_group_size: int | None = None,
    no_eval: bool = False,
    base_gguf: str | None = None,
    trust_remote_code: bool = False,
) -> list[Path]:
    """Export a run as `mlxtune export` does. The arguments are that command's flags.

    `format` is `gguf`, `merged`, `peft` or `gguf-adapter`. The result has the paths that were
    written: first `output`, and then the files beside it, such as the Modelfile.

        mlxtune.export("adapters", format="gguf", output="tuned/model.gguf")
    """
    if format not in _FORMATS:
        raise InputError(f"--format is one of {', '.join(_FORMATS)}, and not {format!r}.")
    if base_gguf and format != "gguf-adapter":
        raise InputError(
            f"--base-gguf is for --format gguf-adapter, and {format} needs no such file. Leave it"
            " out."
        )
    precision = Precision.for_format(format, dtype, quantize, q_bits, q_group_size)
    place = Path(output).expanduser()
    trained = Trained.open(Path(run).expanduser(), model, trust_remote_code)

    if format == "gguf":
        written = _export_gguf(trained, place, precision, no_eval)
    elif format == "merged":
        written = _export_merged(trained, place, precision, no_eval)
    elif format == "peft":
        written = _export_peft(trained, place)
    else:
        written = _export_gguf_adapter(trained, place)
    notices.inform("exported", f"Wrote {', '.join(map(str, written))}.")
    notices.inform("next-steps", next_steps(trained, format, place, base_gguf))
    return written


def _export_gguf(trained: Trained, output: Path, precision: Precision, no_eval: bool) -> list[Path]:
    """Write the whole model as one file, with a Modelfile and a card beside it."""
    modelfile_path = output.parent / "Modelfile"
    if os.path.lexists(modelfile_path) or modelfile_path == output:
        modelfile_path = output.parent / f"{output.name}.Modelfile"
    card_path = output.parent / f"{output.name}.md"
    places = [output, modelfile_path, card_path]
    for place in places:
        _check_is_free(place, trained)
    model = GgufModel(trained, precision)
    for_ollama = modelfile(trained, output.name)
    remedy = "--dtype float32" if precision.dtype else "--q-bits 16"

    with _explaining_failures(output), staged(output.resolve()) as draft:
        with _writing_weights():
            model.write(draft)
        by_loss = None
        if not no_eval and held_out.can_score(trained):
            by_loss = _score_gguf(trained, model, draft.with_name(f"{draft.name}.mlx"), remedy)
        findings = _report(model.survival, by_loss, remedy)
        for finding in model.scale_rounding.findings():
            notices.inform("scales-rounded", finding)
        card = model_card(trained, "gguf", output.name, findings)
        draft.with_name(modelfile_path.name).write_text(for_ollama, "utf-8")
        draft.with_name(card_path.name).write_text(card, "utf-8")
    return places


def _score_gguf(trained: Trained, model: GgufModel, scratch: Path, remedy: str) -> list[str] | None:
    """Score the file's weights with MLX, in a temporary copy. The export does not depend on it."""
    try:
        try:
            with _writing_weights():
                model.write_for_mlx(scratch)
        except (OSError, RuntimeError) as error:
            if failures.recognize(error):
                raise
            held_out.warn_not_scored(
                f"That takes a temporary copy of it, which failed: {first_line(error)}."
            )
            return None
        return held_out.findings(trained, scratch, remedy)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _export_merged(
    trained: Trained, output: Path, precision: Precision, no_eval: bool
) -> list[Path]:
    """Write the whole model as a folder, with its card."""
    if not _is_empty_folder(output):
        _check_is_free(output, trained)
    write = merged_writer(trained, precision)
    with _explaining_failures(output), staged(output.resolve()) as draft:
        with _writing_weights():
            survival = write(draft)
        by_loss = None
        if not no_eval and held_out.can_score(trained):
            by_loss = held_out.findings(trained, draft, precision.remedy)
        findings = _report(survival, by_loss, precision.remedy)
        card = model_card(trained, "merged", output.name, findings)
        (draft / "README.md").write_text(card, "utf-8")
    return [output]


def _export_peft(trained: Trained, output: Path) -> list[Path]:
    """Write an adapter for PEFT, with its card."""
    if not _is_empty_folder(output):
        _check_is_free(output, trained)
    write = peft_writer(trained)
    with _explaining_failures(output), staged(output.resolve()) as draft:
        with _writing_weights():
            write(draft)
        (draft / "README.md").write_text(model_card(trained, "peft", output.name, []), "utf-8")
    return [output]


def _export_gguf_adapter(trained: Trained, output: Path) -> list[Path]:
    """Write an adapter for llama.cpp, with its card and its chat template beside it."""
    card_path = output.parent / f"{output.name}.md"
    template_path = output.parent / f"{output.name}.jinja"
    places = [output, card_path]
    if trained.template:
        places.append(template_path)
    for place in places:
        _check_is_free(place, trained)
    write = gguf_adapter_writer(trained)
    with _explaining_failures(output), staged(output.resolve()) as draft:
        write(draft)
        card = model_card(trained, "gguf-adapter", output.name, [])
        draft.with_name(card_path.name).write_text(card, "utf-8")
        if trained.template:
            draft.with_name(template_path.name).write_text(trained.template, "utf-8")
    return places


@contextmanager
def _writing_weights() -> Iterator[None]:
    """Have MLX give back each tensor's memory as soon as it is written."""
    with limits.holding(mx.set_cache_limit, 0):
        yield
        mx.synchronize()  # Metal may report a failure only now.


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


def _report(survival: UpdateRetention, by_loss: list[str] | None, remedy: str) -> list[str]:
    """Say what is left of the tuning: by the loss if possible, and else by the weights alone."""
    findings = [*survival.findings(), *(by_loss or [])]
    for finding in findings:
        notices.inform("merge-finding", finding)
    if not by_loss and survival.is_poor:
        notices.warn(
            "tuning-may-be-lost",
            f"The model may seem to forget its tuning. If so, try {remedy}.",
        )
    return findings
