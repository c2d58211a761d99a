"""`mlxtune export`: write a run's result for other tools."""

import argparse

from mlxtune.exporting.export import export


def run(arguments: argparse.Namespace) -> None:
    export(
        arguments.run,
        format=arguments.format,
        output=arguments.output,
        model=arguments.model,
        dtype=arguments.dtype,
        quantize=arguments.quantize,
        q_bits=arguments.q_bits,
        q_group_size=arguments.q_group_size,
        no_eval=arguments.no_eval,
        base_gguf=arguments.base_gguf,
        trust_remote_code=arguments.trust_remote_code,
    )
