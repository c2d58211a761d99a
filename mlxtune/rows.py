"""What a model trains on: examples, and the rows that hold one of them or a pair."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from mlxtune.errors import InputError
from mlxtune.image_tokens import as_tokens, is_image

# No token is stored as one of these. The first two stand between the sides of a stored pair.
_SEPARATOR = -(2**31)
_SEPARATOR_IF_PROMPT_SCORED = 1 - 2**31
_IN_FULL = np.array(2 - 2**31, "<i4").tobytes()  # It begins a row that is stored in full.
_HIGHEST_TOKEN = 2**31 - 5  # The complement of a higher one could be mistaken for those.


class Example:
    """A sequence of tokens, a weight for each, and whatever else the loss needs.

    `weights[t]` is how much predicting `tokens[t]` counts. It may be any float, and is 1 by
    default. Nothing predicts the first token, so its weight is taken as 0. Each of the `extras` is
    a number for each token, or one number for the whole example. The loss gets it by its name.

        Example([1, 52, 907, 2], weights=[0, 0, 1, 1], advantage=-0.5)
    """

    def __init__(self, tokens: Any, weights: Any = None, **extras: Any) -> None:
        ids = _numbers("tokens", tokens)
        if ids.ndim != 1 or (ids.size and (ids.dtype.kind == "f" or ids.min() < 0)):
            raise InputError("tokens should be a list of token ids, which are whole numbers.")
        images = is_image(ids.astype(np.int64))
        highest = ids[~images].max(initial=0)
        if highest > _HIGHEST_TOKEN:
            raise InputError(f"tokens holds {highest}, which is too large for a token id.")
        self.tokens = as_tokens(ids)
        self.weights = np.ones(len(ids), np.float32)
        if weights is not None:
            self.weights[:] = self._beside_tokens("weights", weights)
        self.weights[:1] = 0
        self.weights[images] = 0
        self.extras = {name: self._beside_tokens(name, value) for name, value in extras.items()}

    def __repr__(self) -> str:
        names = "".join(f", {name}" for name in self.extras)
        trained = np.count_nonzero(self.weights)
        return f"<{type(self).__name__} of {len(self.tokens)} tokens, {trained} trained{names}>"

    def cut(self, length: int) -> "Example":
        """Return an example of the first `length` tokens."""
        extras = {
            name: extra[:length] if extra.ndim else extra for name, extra in self.extras.items()
        }
        return Example(self.tokens[:length], self.weights[:length], **extras)

    def with_extras(self, **extras: Any) -> "Example":
        """Return a copy that has these extras too."""
        return Example(self.tokens, self.weights, **(self.extras | extras))

    def _beside_tokens(self, name: str, given: Any) -> np.ndarray:
        values = _numbers(name, given).astype(np.float32)
        if values.shape not in ((), self.tokens.shape):
            raise InputError(
                f"{name} has the shape {values.shape}, but there are {len(self.tokens):,} tokens."
                " Give one number for each token, the first included, or one for all."
            )
        return values


class Identity(NamedTuple):
    """Digests of a record's prompt, and of all that it says."""

    prompt: int = 0
    whole: int = 0


@dataclass(frozen=True)
class Row:
    """One example, or the chosen and the rejected one of a pair. They always run together.

    If a pair `scores_prompt`, the loss gets the log-probabilities of all its chosen tokens, and not
    only of those that have a weight. A prompt that the model is to complete has a `case`, which is
    what its rewards get to know, as JSON.

    If a teacher is to see a context, `for_teacher` is the row as the teacher reads it. That trains
    the same tokens in the same order, and its first `context_length` tokens end with the context.
    """

    examples: tuple[Example, ...]
    origin: str
    scores_prompt: bool = False
    case: str = ""
    identity: Identity = field(default=Identity(), compare=False)
    for_teacher: "Row | None" = None
    context_length: int = 0

    @property
    def length(self) -> int:
        """The number of tokens in its longest example."""
        return max(len(example.tokens) for example in self.examples)

    @property
    def size(self) -> int:
        """The number of its tokens, counting one for the separator of a pair."""
        return sum(len(example.tokens) + 1 for example in self.examples) - 1

    @property
    def targets(self) -> int:
        """The number of log-probabilities that the loss gets."""
        return sum(int(np.count_nonzero(mask[1:])) for mask in self.wanted())

    @property
    def shareable(self) -> int:
        """The number of first positions that may run once for all rows that begin alike.

        A shared position has one score, but under a context the score depends on the row.
        """
        if not self.for_teacher:
            return self.length
        return int(self.wanted()[0][1:].argmax())

    def wanted(self) -> list[np.ndarray]:
        """Return a mask for each example, of the tokens whose log-probabilities the loss gets."""
        masks = [example.weights != 0 for example in self.examples]
        if self.scores_prompt:
            masks[0] = ~is_image(self.examples[0].tokens)
        return masks

    def with_extras(self, **extras: Any) -> "Row":
        """Return the same row, with these extras added to each of its examples."""
        examples = tuple(example.with_extras(**extras) for example in self.examples)
        return replace(self, examples=examples)

    def to_bytes(self) -> bytes:
        """Serialize the row. Checkpoints hold fingerprints of these bytes, so they must not change.

        If all weights are 0 or 1, a token of a text takes four bytes: its id if it is trained, and
        else the complement of that. Any other row is stored in full, as safetensors.
        """
        if self.case or self.for_teacher or not all(map(_is_plain, self.examples)):
            return _IN_FULL + safetensors.numpy.save(self._arrays())
        separator = _SEPARATOR_IF_PROMPT_SCORED if self.scores_prompt else _SEPARATOR
        sides = [np.where(side.weights, side.tokens, ~side.tokens) for side in self.examples]
        between = np.array(separator, "<i4").tobytes()
        return between.join(side.astype("<i4").tobytes() for side in sides)

    @classmethod
    def from_bytes(cls, stored: bytes, origin: str) -> "Row":
        """Read what `to_bytes` wrote."""
        if stored.startswith(_IN_FULL):
            return cls._from_arrays(safetensors.numpy.load(stored.removeprefix(_IN_FULL)), origin)
        signed = np.frombuffer(stored, "<i4")
        middle = int(signed.argmin())  # A separator is lower than any token.
        sides = [signed]
        if signed[middle] in (_SEPARATOR, _SEPARATOR_IF_PROMPT_SCORED):
            sides = [signed[:middle], signed[middle + 1 :]]
        examples = tuple(Example(np.where(side < 0, ~side, side), side >= 0) for side in sides)
        scores_prompt = bool(signed[middle] == _SEPARATOR_IF_PROMPT_SCORED)
        return cls(examples, origin, scores_prompt)

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {"scores_prompt": np.array(self.scores_prompt)}
        if self.case:
            arrays["case"] = np.frombuffer(self.case.encode(), np.uint8)
        if self.for_teacher:
            arrays["for_teacher"] = np.frombuffer(self.for_teacher.to_bytes(), np.uint8)
            arrays["context_length"] = np.array(self.for_teacher.context_length, np.int32)
        for number, example in enumerate(self.examples):
            fields = {"tokens": example.tokens, "weights": example.weights, **example.extras}
            arrays |= {f"{number}/{name}": value for name, value in fields.items()}
        return arrays

    @classmethod
    def _from_arrays(cls, arrays: Mapping[str, np.ndarray], origin: str) -> "Row":
        sides = [_starting_with(prefix, arrays) for prefix in ("0/", "1/")]
        examples = tuple(Example(**fields) for fields in sides if fields)
        case = bytes(arrays.get("case", b"")).decode()
        for_teacher = None
        if "for_teacher" in arrays:
            stored = cls.from_bytes(bytes(arrays["for_teacher"]), origin)
            for_teacher = replace(stored, context_length=int(arrays["context_length"]))
        return cls(examples, origin, bool(arrays["scores_prompt"]), case, for_teacher=for_teacher)


def sequences(rows: Sequence[Row]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the tokens of all the rows' examples, and their `wanted` masks, for the engine."""
    tokens = [example.tokens for row in rows for example in row.examples]
    return tokens, [mask for row in rows for mask in row.wanted()]


def shareable(rows: Sequence[Row]) -> list[int]:
    """Return how many first positions each of the rows' `sequences` may share with others."""
    return [row.shareable for row in rows for _ in row.examples]


def fingerprint(rows: Iterable[Row]) -> str:
    """Return a digest of these rows, in this order."""
    digest = hashlib.blake2b(digest_size=16)
    for row in rows:
        digest.update(hashlib.blake2b(row.to_bytes()).digest())
    return digest.hexdigest()


def _is_plain(example: Example) -> bool:
    """Tell whether an example is only text, with weights of 0 and 1."""
    is_text = example.tokens.dtype == np.int32
    is_masked = bool(((example.weights == 0) | (example.weights == 1)).all())
    return is_text and is_masked and not example.extras


def _starting_with(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def _numbers(name: str, given: Any) -> np.ndarray:
    if hasattr(given, "tolist") and not isinstance(given, np.ndarray):
        given = given.tolist()  # NumPy cannot read MLX's bfloat16.
    try:
        values = np.asarray(given)
        if values.dtype.kind in "biu" or (values.dtype.kind == "f" and np.isfinite(values).all()):
            return values
    except ValueError:
        pass
    raise InputError(f"{name} should hold only numbers, and neither NaN nor infinity.")
