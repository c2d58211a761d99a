"""Sampling groups of completions from 4-bit Llama 3 8B, against mlx-lm's batched caches in waves.

The peer reads each prompt once too, and then copies it for each completion. It decodes as many as
fit if all reach the limit, and starts the next wave when the last of them has ended.
"""

from typing import NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np

import mlxtune
import twin
from benchmarks.metal import dry_runs
from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from mlxtune.generation import prefill
from mlxtune.generation.decoder import Decoder
from mlxtune.generation.sampler import Sampling, block_by_block
from mlxtune.generation.turn import Turn
from tests import tiny

PROMPT_TOKENS = 2048
GROUP_SIZE = 8


class Cost(NamedTuple):
    """The modelled time, and MLX's peak above the weights."""

    seconds: float
    megabytes: float


def in_the_queue(session, prompts, lengths, sampling):
    """A dry run computes no token, so each answer is given its stop when it has its length."""

    def stopping(decoder):
        grown = step(decoder)
        for turn in grown:
            if len(turn.answer) == lengths[turn.seed[1]]:
                turn.answer[-1] = tiny.EOS
        return grown

    step = Decoder.step
    with mock.patch.object(Decoder, "step", stopping):
        samples = session.sample(prompts, sampling)
    assert [len(sample.logprobs) for sample in samples] == lengths


def in_waves(session, prompts, lengths, sampling):
    longest = PROMPT_TOKENS + sampling.max_tokens

    def decode(allowance, loader):
        at_once = allowance.bytes // session.guard.cache_layout.line_bytes(longest)
        turns = [
            Turn(p, n, [seed]) for seed, (p, n) in enumerate(zip(prompts, lengths, strict=True))
        ]
        with block_by_block(session.runner.engine, loader):
            for first in range(0, len(turns), at_once):
                wave = turns[first : first + at_once]
                decode_wave(session.model, wave, sampling, allowance.tile_tokens)

    with session.running():
        session.guard.run_sampling(decode, len(prompts), longest)


def decode_wave(model, turns, sampling, tile_tokens):
    def draw_after(tokens):
        drawn, _ = sampling.draw(model(tokens[:, None], cache=cache)[:, -1], turns)
        mx.async_eval(drawn)
        return drawn

    cache = prefill.read_batch(model, [turn.prompt[:-1] for turn in turns], tile_tokens)
    upcoming = draw_after(mx.array([turn.prompt[-1] for turn in turns]))
    while turns:
        drawn = upcoming
        if len(turns[0].answer) + 1 < sampling.max_tokens:
            upcoming = draw_after(drawn)
        for turn, token in zip(turns, np.array(drawn).tolist(), strict=True):
            turn.answer.append(token)
        kept = [line for line, turn in enumerate(turns) if len(turn.answer) < turn.max_tokens]
        if 0 < len(kept) < len(turns):
            upcoming = upcoming[mx.array(kept)]
            for layer in cache:
                layer.filter(kept)
        turns = [turns[line] for line in kept]


def measure(scratch, way, lengths, mac):
    """Sample answers of these lengths, in groups, after a short call that measures the plan."""
    dry_runs.choose_mac(**mac)
    rng = np.random.default_rng(0)
    groups = rng.integers(5, 250, (len(lengths) // GROUP_SIZE, PROMPT_TOKENS)).tolist()
    prompts = [prompt for prompt in groups for _ in range(GROUP_SIZE)]
    settings = {
        "model": dry_runs.save_model(scratch),
        "adapter_path": str(scratch / "run"),
        "max_seq_length": 4096,
    }
    with twin.modelled_time():
        session = mlxtune.Trainer(settings, quiet=True).session
        session.sample([[*groups[0], 5]], Sampling(2, temperature=1, top_p=1, top_k=0, seed=0))
        sampling = Sampling(max(lengths), temperature=1, top_p=1, top_k=0, seed=0)
        peaks = []
        live_bytes, start = mx.get_active_memory(), twin.clock()
        reset = mx.reset_peak_memory
        reset()
        with mock.patch.object(
            mx, "reset_peak_memory", lambda: (peaks.append(mx.get_peak_memory()), reset())
        ):
            way(session, prompts, lengths, sampling)
        peak_bytes = max(mx.get_peak_memory(), *peaks)
        return Cost(twin.clock() - start, (peak_bytes - live_bytes) / 1e6)


def main(scratch):
    one_group = [256] * GROUP_SIZE
    ours, theirs = (in_own_process(measure, way, one_group, {}) for way in (in_the_queue, in_waves))
    targets.figure("8 completions of 256 in waves: MB", theirs.megabytes)
    targets.at_most("8 completions of 256: MB", ours.megabytes, 700)
    targets.at_most("8 completions of 256: time, ours / waves", ours.seconds / theirs.seconds, 1)

    lengths = np.random.default_rng(0).permutation(np.linspace(32, 512, 64).astype(int)).tolist()
    small_mac = {"mac": "M4 Pro", "gibibytes": 16}
    ours, theirs = (
        in_own_process(measure, way, lengths, small_mac) for way in (in_the_queue, in_waves)
    )
    targets.figure("8 groups in 16 GB, in waves: seconds", theirs.seconds)
    targets.figure("8 groups in 16 GB, in waves: MB", theirs.megabytes)
    targets.figure("8 groups in 16 GB: seconds", ours.seconds)
    targets.figure("8 groups in 16 GB: MB", ours.megabytes)
    targets.at_most("8 groups in 16 GB: time, ours / waves", ours.seconds / theirs.seconds, 2 / 3)
