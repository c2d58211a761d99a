"""llama.cpp gives transformers' tokens from the tokenizer in a GGUF file."""

import json
import subprocess
from contextlib import closing

import gguf
import pytest
import transformers
from tokenizers import normalizers
from tokenizers import pre_tokenizers as splitters

from mlxtune.config import Config
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.errors import InputError
from mlxtune.exporting.gguf_tokenizer import tokenizer_metadata
from mlxtune.exporting.trained import Trained
from mlxtune.model.files import ModelFiles
from tests import tiny
from tests.export import vocabularies
from tests.export.vocabularies import INSTRUCTIONS, KINDS, ROLES, SIZE, TEXTS, UNSEEN
from tests.programs import program

PLAIN = "".join([*TEXTS, UNSEEN])
MARKED = "<|im_start|>" + "<|im_end|>\n<think> <s></s>".join([*TEXTS, UNSEEN]) + " <|im_end|> "
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant", "user"], TEXTS, strict=False)
]


def untrained(model, **settings):
    """A run of which only the tokenizer and the prompt format are read."""
    config = Config(model=model, **settings)
    files = ModelFiles.find(model)
    return Trained(files, config, None, PromptFormat(config, files, files.tokenizer()))


def write_tokenizer(folder, size=SIZE, **settings):
    path = folder / "tokenizer.gguf"
    with closing(gguf.GGUFWriter(path, "llama")) as writer:
        tokenizer_metadata(untrained(str(folder), **settings), size)(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    return path


def by_llama_cpp(path, text, *flags):
    command = [program("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape", *flags]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return json.loads(done.stdout)


def field(path, name):
    return gguf.GGUFReader(path).fields[f"tokenizer.{name}"].contents()


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *((kind, "llama") for kind in KINDS if kind != "llama2"),
        ("gemma", "gemma4_text"),
        ("llama2 with a normalizer", "gemma4_text"),
    ],
)
def test_varied_text_has_the_same_tokens(tmp_path, kind, family):
    model = tmp_path / "model"
    vocabularies.save(model, kind, family, num_hidden_layers=4)
    path = write_tokenizer(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for text in (PLAIN, MARKED, "  two spaces first"):
        if kind == "tekken":  # llama.cpp's build 9222 splits its words at combining marks.
            text = text.replace(vocabularies.COMBINING_MARKS, "")
        assert by_llama_cpp(path, text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("template", "text"), [(None, PLAIN), (tiny.TEMPLATE, MARKED)], ids=["plain", "chat"]
)
def test_a_space_at_the_start_only_is_right_for_the_run_s_prompts(tmp_path, template, text):
    model = tmp_path / "model"
    vocabularies.save(model, "llama2", template=template)
    expected = transformers.AutoTokenizer.from_pretrained(model).encode(text)
    assert by_llama_cpp(write_tokenizer(model), text) == expected


@pytest.mark.parametrize("template", [INSTRUCTIONS, ROLES], ids=["with BOS", "without BOS"])
@pytest.mark.parametrize("kind", ["llama2", "llama2 with a normalizer"])
def test_a_sentencepiece_chat_has_the_tokens_of_training(tmp_path, kind, template):
    model = tmp_path / "model"
    vocabularies.save(model, kind, template=template)
    path = write_tokenizer(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    options = {"add_generation_prompt": True, "tokenize": False}
    trained = tokenizer.apply_chat_template(CHAT, **options)
    expected = tokenizer.encode(trained, add_special_tokens=not trained.startswith("<s>"))
    served = tokenizer.apply_chat_template(
        CHAT, chat_template=field(path, "chat_template"), **options
    )
    assert by_llama_cpp(path, served, "--no-bos") == expected
    assert tokenizer.encode(served, add_special_tokens=False) == expected


def test_a_tokenizer_without_merges(tmp_path):
    model = tmp_path / "model"
    tiny.save(model)
    expected = transformers.AutoTokenizer.from_pretrained(model).encode(MARKED)
    assert by_llama_cpp(write_tokenizer(model, tiny.VOCABULARY), MARKED) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"splitter": vocabularies.by_pattern(r"\p{L}+|\p{N}{1,2}|\s+|.")},
        {"splitter": splitters.ByteLevel(add_prefix_space=True)},
        {"normalizer": normalizers.Lowercase()},
        {"ignore_merges": True},
    ],
    ids=["another pattern", "a space in front", "lower case", "whole words first"],
)
def test_an_unknown_way_to_split_is_refused(tmp_path, changes):
    options = {"splitter": splitters.ByteLevel(add_prefix_space=False)} | changes
    model = vocabularies.save(tmp_path / "model", lambda: vocabularies.byte_level(**options))
    with pytest.raises(InputError, match=r"does not know.*Use --format merged"):
        tokenizer_metadata(untrained(model), SIZE)


def test_a_marker_that_swallows_spaces_is_refused(tmp_path):
    model = tmp_path / "model"
    tiny.save(model)
    definition = json.loads((model / "tokenizer.json").read_text())
    definition["added_tokens"][-1]["rstrip"] = True
    (model / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(InputError, match=r"drops the whitespace beside <\|im_end"):
        tokenizer_metadata(untrained(str(model)), SIZE)


def test_every_stop_token_is_listed_and_the_tokenizer_s_own_stays_first(tmp_path):
    model = tmp_path / "model"
    tiny.save(model)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, tiny.EOS]}))
    path = write_tokenizer(model)
    stops = [field(path, f"ggml.{place}_token_id") for place in ("eos", "eot", "eom")]
    assert stops == [tiny.EOS, tiny.SPECIAL.index("<|im_end|>"), 0]
    assert field(path, "ggml.eos_token_ids") == stops
