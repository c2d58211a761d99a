"""Start ranks on 127.0.0.1 as `mlx.launch` does, but keep hold of each process."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

_RANK = """
import os, signal, sys
rank = int(os.environ["MLX_RANK"])
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
{prelude}
import mlxtune.cli
sys.exit(mlxtune.cli.main())
"""


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [found.getsockname()[1] for found in sockets]


def launch(count, config_file, prelude="", flags=(), by_rank=None):
    """`prelude` is Python for each rank to run first. `by_rank` has further flags."""
    hosts = Path(config_file).with_name("hosts.json")
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(count)]))
    command = [sys.executable, "-c", _RANK.format(prelude=prelude), "lora", "-c", config_file]
    environment = os.environ | ({"MLX_HOSTFILE": str(hosts)} if count > 1 else {})
    return [
        subprocess.Popen(
            [*command, *flags, *(by_rank or {}).get(rank, ())],
            env=environment | {"MLX_RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(count)
    ]
