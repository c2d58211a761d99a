"""Seeds that are the same in every Python, so that a stored run resumes anywhere."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

_PRIME_1, _PRIME_2, _PRIME_5 = 11400714785074694791, 14029467366897019727, 2870177450012600261
_WORD = 2**64


def draw_seed() -> int:
    """Draw a seed from MLX's random stream. This waits for the device."""
    return int(mx.random.randint(0, 2**31 - 1))


def derive_seed(*numbers: int) -> int:
    """Derive a seed for MLX from a few integers.

    Each goes through a round of xxHash64. Stored runs depend on the exact values, which equal
    `hash(numbers) % 2**63` in a 64-bit CPython 3.11.
    """
    state = _PRIME_5
    for number in numbers:
        state = (state + _reduced(int(number)) * _PRIME_2) % _WORD
        state = (state << 31 | state >> 33) % _WORD
        state = state * _PRIME_1 % _WORD
    state = (state + (len(numbers) ^ _PRIME_5 ^ 3527539)) % _WORD
    return 1546275796 if state == _WORD - 1 else state % 2**63


def _reduced(number: int) -> int:
    """Reduce the number modulo 2**61 - 1, keeping its sign. -1 becomes -2."""
    size = abs(number) % (2**61 - 1)
    if number >= 0:
        return size
    return -2 if size == 1 else -size


@contextmanager
def random_stream_restored() -> Iterator[None]:
    """Let MLX's random stream go on afterwards from where it is."""
    high, low = mx.random.state[0].tolist()  # type: ignore[index]
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)  # A key is its seed, in two halves.
