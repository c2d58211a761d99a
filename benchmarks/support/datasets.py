"""The public data sets that some figures need. They are fetched once, and are no part of mlxtune.

MLXTUNE_BENCHMARK_DATA names a folder that has them already.
"""

import json
import os
from pathlib import Path
from urllib.request import urlretrieve

from mlxtune.atomic import replacing
from mlxtune.places import cache_folder

# Found on import, since `in_own_process` then points mlxtune at an empty cache.
_FOLDER = Path(os.environ.get("MLXTUNE_BENCHMARK_DATA") or cache_folder() / "benchmarks")
_GITHUB = "https://raw.githubusercontent.com"
_SOURCES = {
    "wikisql/train.jsonl": "ml-explore/mlx-examples/main/lora/data/train.jsonl",
    "wikisql/valid.jsonl": "ml-explore/mlx-examples/main/lora/data/valid.jsonl",
    "sharegpt-identity.json": "lm-sys/FastChat/main/data/dummy_conversation.json",
    "alpaca-identity.json": "hiyouga/LLaMA-Factory/main/data/identity.json",
    "banking77/train.csv": "PolyAI-LDN/task-specific-datasets/master/banking_data/train.csv",
    "banking77/test.csv": "PolyAI-LDN/task-specific-datasets/master/banking_data/test.csv",
    "glaive-toolcall.json": "hiyouga/LLaMA-Factory/main/data/glaive_toolcall_en_demo.json",
    "xquad.en.json": "google-deepmind/xquad/master/xquad.en.json",
}
_SQUAD_ARTICLES = {"fresno.md": "Fresno,_California", "sky.md": "Sky_(United_Kingdom)"}


def public_data(name):
    """Return the path of a file or of a folder of files, and fetch what is missing."""
    for file, source in _SOURCES.items():
        path = _FOLDER / file
        if file.startswith(name) and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                urlretrieve(f"{_GITHUB}/{source}", partial)
    return _FOLDER / name


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def wikisql_rows(split):
    return read_jsonl(public_data("wikisql") / f"{split}.jsonl")


def glaive_chats():
    return json.loads(public_data("glaive-toolcall.json").read_bytes())


def squad():
    """Return a folder with two of SQuAD's articles in `documents`, and `questions.jsonl`."""
    folder = _FOLDER / "squad"
    if not (folder / "questions.jsonl").exists():
        _write_squad(folder, json.loads(public_data("xquad.en.json").read_bytes())["data"])
    return folder


def _write_squad(folder, articles):
    by_title = {article["title"]: article["paragraphs"] for article in articles}
    (folder / "documents").mkdir(parents=True, exist_ok=True)
    lines = []
    for name, title in _SQUAD_ARTICLES.items():
        texts = [f"# {title.replace('_', ' ')}", *(each["context"] for each in by_title[title])]
        (folder / "documents" / name).write_text("\n\n".join(texts) + "\n", "utf-8")
        for paragraph in by_title[title]:
            for asked in paragraph["qas"]:
                answers = [answer["text"] for answer in asked["answers"]]
                lines.append(json.dumps({"question": asked["question"], "answers": answers}))
    (folder / "questions.jsonl").write_text("\n".join(lines) + "\n")


def picture_rows(folder, split):
    """Read the rows that `examples.pictures` generated, with the full paths of their images."""
    rows = read_jsonl(folder / f"{split}.jsonl")
    return [row | {"image": str(folder / row["image"])} for row in rows]
