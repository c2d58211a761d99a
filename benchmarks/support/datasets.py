"""The public data sets that some figures need. They are fetched once, and are no part of mlxtune.

MLXTUNE_BENCHMARK_DATA names a folder that has them already.
"""

import os
from pathlib import Path
from urllib.request import urlretrieve

from mlxtune.atomic import replacing
from mlxtune.places import cache_folder

_GITHUB = "https://raw.githubusercontent.com"
_SOURCES = {
    "wikisql/train.jsonl": "ml-explore/mlx-examples/main/lora/data/train.jsonl",
    "wikisql/valid.jsonl": "ml-explore/mlx-examples/main/lora/data/valid.jsonl",
    "sharegpt-identity.json": "lm-sys/FastChat/main/data/dummy_conversation.json",
    "alpaca-identity.json": "hiyouga/LLaMA-Factory/main/data/identity.json",
    "glaive-toolcall.json": "hiyouga/LLaMA-Factory/main/data/glaive_toolcall_en_demo.json",
}


def public(name):
    """The path of a file, or of a folder of files."""
    folder = Path(os.environ.get("MLXTUNE_BENCHMARK_DATA") or cache_folder() / "benchmarks")
    for file, source in _SOURCES.items():
        if file.startswith(name) and not (folder / file).exists():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / file) as partial:
                urlretrieve(f"{_GITHUB}/{source}", partial)
    return folder / name
