"""Small tokenizers of each kind that a GGUF file can hold, and texts that tell them apart."""

import io
import json

import sentencepiece
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5
from transformers.tokenization_utils_base import generate_merges

from tests import tiny

COMBINING_MARKS = "नमस्ते दुनिया, किताब। สวัสดีครับ مَرْحَبًا"
TEXTS = [
    "Hello world. It's what they'RE saying, isn't it? I'LL see: camelCase, HTTPServer, iPhone.",
    "In 2024, 1234567 people paid $3.14159 for 12kg, 007 times; x1 = 99%.  42",
    "def f(x):\n\tif x:\n        return [1,  2]   # a/b\r\n\n\n    pass  \n",
    "See https://example.org/a/b?c=d...\n/usr/bin -> (ok)!!\n\n",
    "Grüße aus Köln, naïve café. Привет, мир! 你好，世界。こんにちは",  # noqa: RUF001
    COMBINING_MARKS,
    "Family 👨‍👩‍👧 and 🙂, a\u00a0b, ½ and ②.",
]
UNSEEN = "Unseen: ᚠᚢᚦ 𝔘 🦜, zyzzyva 8675309."  # noqa: RUF001
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
SIZE = 1200
"""The rows of the embedding, of which each tokenizer leaves some spare."""
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ ' ' + m.content + eos_token }}{% else %}[INST] {{ m.content }} [/INST]{% endif %}"
    "{% endfor %}"
)
ROLES = (
    "{% for m in messages %}{{ m.role + ':\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def by_pattern(pattern):
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    return splitters.Sequence([splitters.Split(Regex(pattern), "isolated"), as_bytes])


def byte_level(splitter, ignore_merges=False, normalizer=None, adds_bos=False):
    """Its merges are learned without splitting, so a wrong rule for that gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = splitters.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    windows = [text[start : start + 3] for text in TEXTS for start in range(len(text))]
    tokenizer.train_from_iterator(windows, trainer)
    definition = json.loads(tokenizer.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary["Ġzyzzyva"] = len(vocabulary)  # No merge leads to it.
    definition["model"]["ignore_merges"] = ignore_merges
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.ByteLevel()
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return wrapped(tokenizer)


def wrapped(tokenizer):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )


def sentencepiece_model(**options):
    """Return the model that SentencePiece trains with Llama 2's options."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS, "user assistant request answer [INST]"] * 3),
        model_writer=file,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


def llama2(**options):
    """As transformers converts SentencePiece's model, with a space only at a text's start."""
    model = sentencepiece_model(**options)
    vocabulary = {model.id_to_piece(number): number for number in range(len(model))}
    scores = {piece: model.get_score(number) for piece, number in vocabulary.items()}
    merges = generate_merges(vocabulary, scores)
    return transformers.LlamaTokenizer(vocabulary, merges, add_bos_token=True)


def llama2_with_normalizer():
    """As the first conversions of Llama 2 were, with a space after every special token."""
    tokenizer = llama2().backend_tokenizer
    tokenizer.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return wrapped(tokenizer)


def gemma():
    source = llama2(user_defined_symbols=["\n"])
    model = json.loads(source.backend_tokenizer.to_str())["model"]
    tokenizer = transformers.GemmaTokenizer(
        vocab=model["vocab"],
        merges=[tuple(pair) for pair in model["merges"]],
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
    )
    tokenizer.add_tokens(
        [transformers.AddedToken(text, normalized=False) for text in ("▁▁", "\n\n")]
    )
    return tokenizer


_WORDS = splitters.ByteLevel(add_prefix_space=False)
_LLAMA3 = TikTokenConverter().pattern
KINDS = {
    "gpt2": lambda: byte_level(_WORDS),
    "smollm": lambda: byte_level(splitters.Sequence([splitters.Digits(True), _WORDS])),
    "llama3": lambda: byte_level(by_pattern(_LLAMA3), ignore_merges=True, adds_bos=True),
    "llama3 by merges": lambda: byte_level(by_pattern(_LLAMA3)),
    "tekken": lambda: byte_level(by_pattern(_TEKKEN), ignore_merges=True, adds_bos=True),
    "qwen2": lambda: byte_level(
        by_pattern(tokenization_qwen2.PRETOKENIZE_REGEX), normalizer=normalizers.NFC()
    ),
    "qwen3_5": lambda: byte_level(
        by_pattern(tokenization_qwen3_5.PRETOKENIZE_REGEX), normalizer=normalizers.NFC()
    ),
    "llama2": llama2,
    "llama2 with a normalizer": llama2_with_normalizer,
    "gemma": gemma,
}


def save(folder, kind, family="llama", template=tiny.TEMPLATE, **changes):
    """Write a tiny model with a tokenizer of this kind, or from this function."""
    tiny.save(folder, family, **{"vocab_size": SIZE, "num_hidden_layers": 2} | changes)
    tokenizer = KINDS.get(kind, kind)()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens([transformers.AddedToken("<think>", normalized=False)])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)
