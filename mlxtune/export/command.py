"""Check what is asked, and write it so that a refusal or a failure leaves nothing behind."""

import argparse
import logging
import os
from pathlib import Path

import mlx.core as mx

from mlxtune import failures
from mlxtune.errors import InputError, MlxtuneError, first_line
from mlxtune.export.gguf_adapter import gguf_writer
from mlxtune.export.merged import merged_writer
from mlxtune.export.peft_adapter import peft_writer
from mlxtune.export.precision import Precision
from mlxtune.export.staging import staged
from mlxtune.export.trained import Trained
from mlxtune.memory import limits

log = logging.getLogger(__name__)


def export(arguments: argparse.Namespace) -> None:
    output = Path(arguments.output).expanduser()
    precision = Precision(
        arguments.dtype,
        arguments.quantize or bool(arguments.q_bits or arguments.q_group_size),
        arguments.q_bits,
        arguments.q_group_size,
    )
    if arguments.format != "merged" and (precision.dtype or precision.quantize):
        raise InputError("--dtype and --quantize are for --format merged. Leave them out.")
    is_empty_folder = output.is_dir() and arguments.format != "gguf" and not any(output.iterdir())
    if os.path.lexists(output) and not is_empty_folder:
        raise InputError(f"--output: {output} exists already. Remove it, or name another place.")

    trained = Trained.open(
        Path(arguments.run).expanduser(), arguments.model, arguments.trust_remote_code
    )
    if arguments.format == "merged":
        write = merged_writer(trained, precision)
    else:
        write = {"peft": peft_writer, "gguf": gguf_writer}[arguments.format](trained)
    try:
        with staged(output.resolve()) as partial, limits.holding(mx.set_cache_limit, 0):
            write(partial)
            mx.synchronize()  # Metal may report a failure only now.
    except (OSError, RuntimeError) as error:  # MLX reports a failed write as the latter.
        if failure := failures.recognize(error):
            raise MlxtuneError(f"Nothing was written: {failure.what}. {failure.remedy}") from None
        raise MlxtuneError(
            f"{output} could not be written: {first_line(error)}. Make room on the disk, or choose"
            " another place."
        ) from None
    log.info("Wrote %s.", output)
