"""Run the sampler's queue on a bare model, and dialogues that follow a script."""

import tempfile
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import mlx.core as mx
from transformers import AutoTokenizer

from mlxtune.engine.patches import intercept, original
from mlxtune.generation.cache_layout import CacheLayout
from mlxtune.generation.dialogue import SingleTurn
from mlxtune.generation.queue import Queue
from mlxtune.generation.sample import Endings
from mlxtune.generation.sampler import Allowance, Sampling
from tests import tiny


@cache
def tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        tiny.save_tokenizer(Path(folder))
        return AutoTokenizer.from_pretrained(folder)


def converse(model, dialogues, at_once=10**6, room=2**50, tile_tokens=48, **options):
    """Answer the dialogues. The `options` are those of `Sampling`, `stops` and `on_tokens`."""
    model.eval()
    endings = Endings(tokenizer(), options.pop("stops", [[tiny.EOS]]), limit=10**6)
    on_tokens = options.pop("on_tokens", None)
    greedy = {"max_tokens": 3, "temperature": 0, "top_p": 1, "top_k": 0, "seed": 0}
    queue = Queue(model, layout_of(model), Sampling(**greedy | options), endings)
    queue.start(dialogues)
    queue.run(Allowance(at_once, room, 10**6, tile_tokens), on_tokens)
    assert not queue


def answers(model, prompts, **options):
    dialogues = [SingleTurn(prompt) for prompt in prompts]
    converse(model, dialogues, **options)
    return [
        each.sample.tokens[len(p) :].tolist() for each, p in zip(dialogues, prompts, strict=True)
    ]


def layout_of(model):
    """Return the model's layout, and keep it, so that no count includes the probes for it."""
    if "_layout" not in model.__dict__:
        model.__dict__["_layout"] = CacheLayout.of(model.eval())
    return model.__dict__["_layout"]


@contextmanager
def calls_of(model):
    """Give a list of the tokens with which the model is called."""

    def noting(model, tokens, **options):
        calls.append(tokens)
        return original(model, tokens, **options)

    calls = []
    layout_of(model)
    with intercept([model], noting):
        yield calls


def greedy(model, prompt, max_tokens):
    """The prompt and its likeliest answer, from whole forward passes without a cache."""
    tokens = list(prompt)
    while len(tokens) == len(prompt) or (
        len(tokens) < len(prompt) + max_tokens and tokens[-1] != tiny.EOS
    ):
        tokens.append(model(mx.array([tokens]))[0, -1].argmax().item())
    return tokens


def finished():
    future = Future()
    future.set_result(None)
    return future


class Scripted:
    """Adds the next of its `results` after each answer. `tool` makes the future to wait for.

    With `forgets`, it leaves out each answer and so many of the tokens before it.
    """

    def __init__(self, prompt, results, tool=finished, forgets=None):
        self.prompts = [list(prompt)]
        self.samples = []
        self._results = list(results)
        self._tool = tool
        self._forgets = forgets

    @property
    def tokens(self):
        return [sample.tokens.tolist() for sample in self.samples]

    def next_prompt(self):
        return self.prompts[-1] if len(self.prompts) > len(self.samples) else None

    def hear(self, sample):
        self.samples.append(sample)
        if not self._results:
            return None
        history = sample.tokens.tolist()
        if self._forgets is not None:
            history = history[: len(self.prompts[-1]) - self._forgets]
        self.prompts.append(history + self._results.pop(0))
        return self._tool()
