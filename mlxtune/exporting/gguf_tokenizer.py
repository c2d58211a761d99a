"""A GGUF file's tokenizer, with the run's prompt format and stop tokens.

It is read from the tokenizer as transformers has loaded it, which is what training used. That can
differ from `tokenizer.json`, since some of transformers' classes bring their own rules.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import gguf

from mlxtune import notices
from mlxtune.data.encode import reasoning
from mlxtune.data.encode.prompt_format import PromptFormat
from mlxtune.errors import InputError
from mlxtune.exporting.gguf_splitting import SENTENCEPIECE, SPACE, splitting_name
from mlxtune.exporting.prompting import gguf_template, sample_prompt
from mlxtune.exporting.trained import Trained
from mlxtune.text import printable

_INSTEAD = (
    "Use --format merged, which mlx_lm.server and LM Studio load, and which llama.cpp's"
    " convert_hf_to_gguf.py converts if it knows the model."
)
# Servers hide control tokens, and have to see these to find reasoning and tool calls.
_VISIBLE = {
    reasoning.OPEN,
    reasoning.CLOSE,
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
}
# llama.cpp stops at these whatever a file says.
_KNOWN_STOPS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
}
# llama.cpp needs at least one merge. This sign stands for no byte, so the merge never applies.
_IDLE_MERGE = "␀ ␀"


def tokenizer_metadata(trained: Trained, vocabulary_size: int) -> Callable[[gguf.GGUFWriter], None]:
    """Check that llama.cpp can tokenize as training did, and return a function that tells it how.

    `vocabulary_size` is the number of rows in the model's embedding.
    """
    prompt_format = trained.prompt_format
    if prompt_format is None:
        raise InputError(
            f"{trained.files.name} has no tokenizer, which a GGUF file needs. Use --format merged."
        )
    backend = getattr(prompt_format.tokenizer, "backend_tokenizer", None)
    definition = json.loads(backend.to_str()) if backend else {}
    splitting = splitting_name(definition) if backend else None
    if splitting is None:
        raise InputError(
            f"The tokenizer of {trained.files.name} is of a kind that --format gguf does not know,"
            f" so llama.cpp might split text differently from training. {_INSTEAD}"
        )
    template = gguf_template(prompt_format, trained.template)
    sample = sample_prompt(prompt_format, template)
    _check_added_tokens(definition, sample)

    is_sentencepiece = splitting == SENTENCEPIECE
    tokens, types = _vocabulary(definition, vocabulary_size, is_sentencepiece)
    merges = definition["model"]["merges"]
    stops = _stops(prompt_format, tokens, sample)
    adds_space = is_sentencepiece and _adds_space(prompt_format, sample)
    is_gemma4 = trained.files.config["model_type"].startswith("gemma4")

    def write(writer: gguf.GGUFWriter) -> None:
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        writer.add_add_space_prefix(adds_space)
        if not is_sentencepiece or is_gemma4:  # For Gemma 4, Ollama reads merges and no scores.
            writer.add_token_merges([" ".join(pair) for pair in merges] or [_IDLE_MERGE])
        if not is_sentencepiece:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(splitting)
        elif is_gemma4 and not adds_space and _keeps_lines_apart(merges):
            writer.add_tokenizer_model("gemma4")
        else:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            writer.add_token_scores(_scores(tokens, merges))
        _write_special_tokens(writer, prompt_format, stops, vocabulary_size)
        if template:
            writer.add_chat_template(template)
        writer.add_sampling_temp(0.0)  # llama-server then answers as `mlxtune chat` does.

    return write


def _check_added_tokens(definition: dict[str, Any], sample: str) -> None:
    """Refuse a prompt format with a token that swallows spaces, which GGUF cannot express."""
    for token in definition["added_tokens"]:
        text = re.escape(token["content"])
        swallows_before = token["lstrip"] and re.search(rf"\s{text}", sample)
        swallows_after = token["rstrip"] and re.search(rf"{text}\s", sample)
        if swallows_before or swallows_after:
            raise InputError(
                f"This tokenizer drops the whitespace beside {printable(token['content'])}, and"
                f" llama.cpp would keep it, so prompts would differ from training. {_INSTEAD}"
            )


def _vocabulary(
    definition: dict[str, Any], size: int, is_sentencepiece: bool
) -> tuple[list[str], list[gguf.TokenType]]:
    """Return a token and its type for each row of the embedding, which may have spare rows."""
    known = {}
    for text, number in definition["model"]["vocab"].items():
        is_byte = is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text)
        known[number] = text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for token in definition["added_tokens"]:
        text = token["content"]
        if token["special"] and text not in _VISIBLE:
            kind = gguf.TokenType.CONTROL
        elif is_sentencepiece and SPACE in text:  # Only a normal token prints the sign as a space.
            kind = gguf.TokenType.NORMAL
        else:
            kind = gguf.TokenType.USER_DEFINED
        known[token["id"]] = text, kind
    rows = [known.get(row, (f"[PAD{row}]", gguf.TokenType.UNUSED)) for row in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _keeps_lines_apart(merges: list[list[str]]) -> bool:
    """Tell whether no token joins a line break to other text, as llama.cpp's gemma4 assumes."""
    return not any("\n" in token and token.strip("\n") for token in map("".join, merges))


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Return scores in the order of the merges. llama.cpp forms the highest-scoring token first."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _adds_space(prompt_format: PromptFormat, sample: str) -> bool:
    """Tell whether llama.cpp should put a space before a text and after each special token.

    It can do so everywhere or nowhere, while most of these tokenizers do so only at the very
    start. So the choice is the one that gives the run's prompts their tokens.
    """
    tokenizer = prompt_format.tokenizer
    tokens = tokenizer.encode(sample, add_special_tokens=False)
    spelled = _spelled(tokenizer.convert_ids_to_tokens(tokens))
    if spelled == sample:
        return False
    added = prompt_format.template.added.pattern
    pieces = filter(None, re.split(f"({added})", sample))
    spaced = "".join(piece if re.fullmatch(added, piece) else f" {piece}" for piece in pieces)
    if spelled != spaced:
        notices.warn(
            "gguf-spaces",
            "llama.cpp puts a space after every special token, and this tokenizer after only some,"
            " so prompts differ a little from training. Compare the answers with mlxtune chat's.",
        )
    return True


def _spelled(tokens: list[str]) -> str:
    """Return the text of SentencePiece's tokens, with every space that was added to it."""
    spelled = b""
    for token in tokens:
        byte = re.fullmatch("<0x([0-9A-F]{2})>", token)
        spelled += bytes.fromhex(byte[1]) if byte else token.replace(SPACE, " ").encode()
    return spelled.decode()


def _stops(prompt_format: PromptFormat, tokens: list[str], sample: str) -> list[int]:
    """Return the tokens that end an answer, for the three places that a GGUF file has for them.

    The tokenizer's own is first, since a template's `eos_token` is read from that place.
    """
    own = prompt_format.tokenizer.eos_token_id
    stops = [stop[0] for stop in prompt_format.stops if len(stop) == 1 and stop[0] < len(tokens)]
    stops.sort(
        key=lambda stop: (stop != own, tokens[stop] not in sample, tokens[stop] in _KNOWN_STOPS)
    )
    unlisted = [tokens[stop] for stop in stops[3:] if tokens[stop] not in _KNOWN_STOPS]
    if marker := prompt_format.marker_of_several_tokens:
        unlisted.append(marker)
    if unlisted:
        notices.warn(
            "gguf-stop-strings",
            f"A GGUF file cannot say that an answer ends at {printable(' or '.join(unlisted))}. The"
            " Modelfile tells Ollama. In other programs, set it as a stop string.",
        )
    return stops


def _write_special_tokens(
    writer: gguf.GGUFWriter, prompt_format: PromptFormat, stops: list[int], vocabulary_size: int
) -> None:
    tokenizer = prompt_format.tokenizer
    for token, add in (
        (tokenizer.bos_token_id, writer.add_bos_token_id),
        (tokenizer.unk_token_id, writer.add_unk_token_id),
        (tokenizer.pad_token_id, writer.add_pad_token_id),
    ):
        if token is not None and token < vocabulary_size:
            add(token)
    writer.add_add_bos_token(prompt_format.adds_bos)
    writer.add_add_eos_token(False)
    if not stops:
        return
    writer.add_eos_token_id(stops[0])
    # Without an end of turn, Ollama assumes that of Gemma's own vocabulary.
    writer.add_eot_token_id(stops[1] if len(stops) > 1 else stops[0])
    if len(stops) > 2:
        writer.add_eom_token_id(stops[2])
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Only Ollama reads this.
