"""A real llama whose weights make it answer every prompt with the same pieces of text."""

from pathlib import Path

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer

from tests import tiny

CHANNELS = (
    "{% for m in messages %}"
    "{% if '<|channel|>' in m.content %}{{ raise_exception('A channel in content') }}{% endif %}"
    "<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def save(folder, pieces, template=tiny.TEMPLATE, chooses=False):
    """Each piece becomes a token, which is special if it starts with `<|`. No two may be equal.

    The block adds nothing, so a token's embedding alone decides which token follows it. A model
    that `chooses` answers with just one of the pieces, each as likely as the others.
    """
    folder = Path(tiny.save(folder, template=template, num_hidden_layers=1))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([piece for piece in pieces if piece.startswith("<|")])
    tokenizer.add_tokens([piece for piece in pieces if not piece.startswith("<|")])
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    width = weights["lm_head.weight"].shape[1]
    places, head = np.zeros(tiny.VOCABULARY, int), np.zeros((tiny.VOCABULARY, width), np.float32)
    for place, token in enumerate([*map(tokenizer.token_to_id, pieces), tiny.EOS]):
        head[token, place], places[token] = 10, place + 1
    places[tiny.EOS] = 0
    if chooses:
        tokens = list(map(tokenizer.token_to_id, pieces))
        places[tokens], head[:] = 1, 0
        head[tokens, 0] = head[tiny.EOS, 1] = 3
        head[tokens, range(2, 2 + len(tokens))] = 3  # With these, training can tell them apart.
    weights["lm_head.weight"] = mx.array(head)
    weights["model.embed_tokens.weight"] = mx.eye(width)[mx.array(places)]
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"model.layers.0.{name}.weight"] *= 0
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})
    return str(folder)
