"""Recognize a tokenizer by how it splits text, and find llama.cpp's name for that.

A GGUF file holds no rule for splitting, only the name of one that is built into llama.cpp. A wrong
name gives other tokens with no error, so a tokenizer has to match a rule exactly.
"""

from typing import Any

SPACE = "▁"
"""What SentencePiece writes for a space."""
SENTENCEPIECE = "sentencepiece"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    rf"{_CONTRACTION}|{_BEFORE_WORD}\p{{L}}+|\p{{N}}{{1,3}}|{_PUNCTUATION}[\r\n]*|{_WHITESPACE}"
)
_QWEN2 = rf"{_CONTRACTION}|{_BEFORE_WORD}\p{{L}}+|\p{{N}}|{_PUNCTUATION}[\r\n]*|{_WHITESPACE}"
_QWEN3_5 = (
    rf"{_CONTRACTION}|{_BEFORE_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
)
_TEKKEN = (
    rf"{_BEFORE_WORD}{_UPPER}*{_LOWER}+|{_BEFORE_WORD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"|{_PUNCTUATION}[\r\n/]*|{_WHITESPACE}"
)

# By the steps that split a text, and by whether a word that is a token skips the merges.
_BYTE_LEVEL_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    (("GPT-2's words",), False): "gpt-2",
    (("digits", "GPT-2's words"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_QWEN3_5, "bytes"), False): "qwen35",
    ((_TEKKEN, "bytes"), True): "tekken",
}

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}


def splitting_name(definition: dict[str, Any]) -> str | None:
    """Return `SENTENCEPIECE` or llama.cpp's name for a byte-level tokenizer, or else None.

    `definition` is in the form of `tokenizer.json`.
    """
    model = definition["model"]
    unsupported = "dropout", "continuing_subword_prefix", "end_of_word_suffix"
    if model["type"] != "BPE" or any(model.get(option) for option in unsupported):
        return None
    normalizers = _steps(definition["normalizer"], "normalizers")
    splitters = _steps(definition["pre_tokenizer"], "pretokenizers")
    if _is_sentencepiece(model, normalizers, splitters):
        return SENTENCEPIECE
    # llama.cpp does not compose accents as Qwen does, but nearly all text has them composed.
    if normalizers not in ([], [{"type": "NFC"}]):
        return None
    steps = tuple(map(_describe, splitters))
    return _BYTE_LEVEL_NAMES.get((steps, bool(model.get("ignore_merges"))))


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Flatten a normalizer or a pre-tokenizer, whose sequences list their steps under `key`."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    return [step for inner in part[key] for step in _steps(inner, key)]


def _describe(step: dict[str, Any]) -> str:
    """Return a step of a pre-tokenizer as `_BYTE_LEVEL_NAMES` lists it."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "GPT-2's words" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex", "unknown")
    return "unknown"


def _is_sentencepiece(
    model: dict[str, Any], normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]]
) -> bool:
    """Tell whether it marks spaces, merges across the whole text, and falls back to bytes."""
    has_all_bytes = all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
    if not model.get("byte_fallback") or not has_all_bytes or model.get("ignore_merges"):
        return False
    if normalizers in ([_MARK_SPACES], [_PREPEND_SPACE, _MARK_SPACES]):
        # Gemma goes on to split at spaces, of which none is left.
        return all(step.get("pattern") == {"String": " "} for step in splitters)
    if normalizers or len(splitters) != 1:
        return False
    step = splitters[0]
    return step["type"] == "Metaspace" and step["replacement"] == SPACE and not step["split"]
