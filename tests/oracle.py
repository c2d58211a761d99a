"""Plain autodiff of the whole model: what the engine has to equal."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxtune.device import meter


def ragged(lengths, seed=0, masked=True):
    """Padded tokens and weights. Each row trains its last token, and others at random."""
    rng = np.random.default_rng(seed)
    shape = (len(lengths), max(lengths))
    tokens = rng.integers(5, 250, shape)
    weights = rng.choice([0, 0.5, 1, 1], shape) if masked else np.ones(shape)
    for row, length in enumerate(lengths):
        tokens[row, length:] = weights[row, length:] = 0
        weights[row, length - 1] = 1
    return tokens, weights.astype(np.float32)


def branching(lengths=(52, 44, 30, 21), shared=(32, 32, 15, 0), masked=True):
    """Rows that begin like the first, up to so many tokens."""
    tokens, weights = ragged(lengths, masked=masked)
    for row, count in enumerate(shared):
        tokens[row, :count] = tokens[0, :count]
    return tokens, weights


def trimmed(tokens, weights):
    """Turn both into lists of rows, without the padding."""
    ends = [np.flatnonzero(line)[-1] + 1 for line in weights]
    token_rows = [line[:end] for line, end in zip(tokens, ends, strict=True)]
    weight_rows = [line[:end] for line, end in zip(weights, ends, strict=True)]
    return [token_rows, weight_rows]


def padded(tokenizer, records):
    rows = [[*tokenizer.encode(record["text"]), tokenizer.eos_token_id] for record in records]
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int32)
    weights = np.zeros(tokens.shape, np.float32)
    for index, row in enumerate(rows):
        tokens[index, : len(row)], weights[index, : len(row)] = row, 1
    return tokens, weights


def plain_loss(model, tokens, weights):
    tokens, weights = mx.array(tokens), mx.array(weights)[:, 1:]
    logits = model(tokens[:, :-1]).astype(mx.float32)
    return (nn.losses.cross_entropy(logits, tokens[:, 1:]) * weights).sum() / weights.sum()


def plain_step(model, tokens, weights, forward=None):
    parameters = model.trainable_parameters()
    found = nn.value_and_grad(model, plain_loss)(forward or model, tokens, weights)
    mx.eval(found)
    model.update(parameters)
    return found


def error(found, expected):
    """The largest difference in any tensor, as a share of that tensor's largest expected entry.

    A tensor that is zero but for rounding, such as the gradient of a key's bias, has no size of its
    own. One under a millionth of the largest tensor is therefore judged by the size of that.
    """
    found, expected = dict(tree_flatten(found)), dict(tree_flatten(expected))
    assert found.keys() == expected.keys()
    differences = np.array([float(mx.abs(found[k] - v).max()) for k, v in expected.items()])
    sizes = np.array([float(mx.abs(value).max()) for value in expected.values()])
    return float(np.max(differences / np.where(sizes > 1e-6 * sizes.max(), sizes, sizes.max())))


def assert_same_step(found, expected, tolerance=1e-4):
    assert abs(float(found[0]) / float(expected[0]) - 1) < tolerance
    assert error(found[1], expected[1]) < tolerance


def peak(work):
    """What `work` needs above what is live."""
    before = meter.active_bytes()
    mx.reset_peak_memory()
    mx.eval(work())
    return meter.read().peak_bytes - before
