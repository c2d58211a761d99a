"""mlx-vlm's own processor, adapter loader and forward pass, under plain autodiff."""

import mlx.core as mx
import mlx.nn as nn
import mlx_vlm
import numpy as np
from mlx.utils import tree_flatten


class Oracle:
    def __init__(self, folder, adapter=None):
        self.model, self.processor = mlx_vlm.load(str(folder), adapter and str(adapter))

    def inputs(self, messages, as_prompt=False):
        parts = (p for m in messages if isinstance(m["content"], list) for p in m["content"])
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.processor.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=as_prompt
        )
        found = dict(self.processor(images=images or None, text=[text], add_special_tokens=False))
        found.pop("attention_mask", None)
        return {"pixel_values": None} | found

    def logits(self, inputs):
        for name in ("_position_ids", "_rope_deltas"):  # It would reuse those of the last row.
            vars(self.model.language_model)[name] = None
        return self.model(mask=None, **inputs).logits[0]

    def logprobs(self, messages, to_the_end=False):
        """Those of the last answer's tokens, through the one that ends it."""
        inputs = self.inputs(messages)
        start = self.inputs(messages[:-1], as_prompt=True)["input_ids"].size
        end = inputs["input_ids"].size
        if not to_the_end:
            end -= 1  # The newline after the end of the turn.
        logits = self.logits(inputs)[start - 1 : end - 1]
        targets = inputs["input_ids"][0, start:end]
        return -nn.losses.cross_entropy(logits.astype(mx.float32), targets)

    def loss_and_gradients(self, loss, also=None):
        """For the adapters, and the parameters of the module `also`."""
        self.model.train()
        if also:
            self.model[also].unfreeze()
        value, grads = nn.value_and_grad(self.model, loss)()
        return float(value), dict(tree_flatten(grads))

    def greedy(self, messages, count):
        """Without a cache: the whole sequence runs again for each token."""
        inputs, answer = self.inputs(messages, True), []
        for _ in range(count):
            answer.append(int(self.logits(inputs)[-1].argmax()))
            inputs["input_ids"] = mx.concatenate([inputs["input_ids"], mx.array([answer[-1:]])], 1)
        return answer


def assert_close(found, expected, tolerance=1e-4):
    """Tensor by tensor, as a share of each one's largest value."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        largest = np.abs(np.array(values)).max()
        assert largest > 0, name
        assert np.abs(np.array(found[name] - values)).max() <= tolerance * largest, name
