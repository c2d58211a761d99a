"""The sampler's queue: turns, shared prompts, a tight budget, slow tools and failures."""

import os
import signal
import threading
from concurrent.futures import Future

import mlx.core as mx
import numpy as np
import pytest

import mlxtune
from mlxtune.engine.patches import intercept, original
from mlxtune.generation import pending, prefill
from mlxtune.generation.sampler import Sampling
from mlxtune.layers import embedding_table
from tests import tiny, zoo
from tests.failing_gpu import NO_MEMORY, WATCHDOG, FailingGpu
from tests.oracle import peak
from tests.sampling import Scripted, answers, calls_of, converse, finished, layout_of

FAMILIES = ["llama", "gemma3_text", "qwen3_5"]  # Plain attention, a window, and a recurrent state.
SYSTEM = list(range(100, 130))
OPENINGS = [[*SYSTEM, *range(10, 20)], [*SYSTEM, *range(30, 47)]]
OFTEN = [[token] for token in range(10, 260, 12)]  # With these stops, answers differ in length.
WARM = {"temperature": 1, "max_tokens": 24, "stops": OFTEN}


def episodes(group_size=3, turns=3, result_lengths=(1, 5, 9), **options):
    """Make two groups of dialogues, whose tools' results differ in length."""
    dialogues = []
    for number, opening in enumerate(each for each in OPENINGS for _ in range(group_size)):
        lengths = np.resize(np.roll(result_lengths, number), turns - 1)
        results = [list(range(50 + number, 50 + number + length)) for length in lengths]
        dialogues.append(Scripted(opening, results, **options))
    return dialogues


def played(model, dialogues, **options):
    converse(model, dialogues, **WARM | options)
    return [dialogue.tokens for dialogue in dialogues]


def assert_sampled_in_context(model, dialogues):
    """Compare each token's log-probability with that of a whole forward pass without a cache."""
    for dialogue in dialogues:
        for prompt, sample in zip(dialogue.prompts, dialogue.samples, strict=True):
            assert sample.tokens[: len(prompt)].tolist() == prompt
            logits = model(mx.array(sample.tokens[None, :-1]))[0, len(prompt) - 1 :]
            logprobs = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
            expected = logprobs[np.arange(len(logprobs)), sample.tokens[len(prompt) :]]
            np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("group_size", [1, 3])
@pytest.mark.parametrize("forgets", [None, 2])
@pytest.mark.parametrize("family", [*FAMILIES, "gemma4_text", "gpt_oss", "deepseek_v3", "llama4"])
def test_every_turn_is_sampled_in_its_context(family, forgets, group_size):
    model, dialogues = zoo.model(family), episodes(group_size, forgets=forgets)
    played(model, dialogues)
    assert_sampled_in_context(model, dialogues)


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(prefill.RECURRENT_AND_PADDABLE))
def test_recurrent_models_read_prompts_of_unequal_length_together(family):
    model, dialogues = zoo.model(family), episodes(result_lengths=(1, 2, 9))
    with calls_of(model) as calls:
        played(model, dialogues)
    assert calls[1].shape == (2, 16)
    assert_sampled_in_context(model, dialogues)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("group_size", [1, 4])
def test_no_token_is_read_twice_in_five_turns(family, group_size):
    model, dialogues = tiny.model(family), episodes(group_size, turns=5, result_lengths=[6])
    with calls_of(model) as calls:
        played(model, dialogues)
    starts = {
        tuple(dialogue.tokens[-1][:end])
        for dialogue in dialogues
        for end in range(1, len(dialogue.tokens[-1]) + 1)
        if end < len(dialogue.prompts[0])
    }
    # From its prompt's last token on, each dialogue has tokens of its own.
    own = sum(len(each.tokens[-1]) - len(each.prompts[0]) + 1 for each in dialogues)
    read = sum(np.count_nonzero(call) if call.shape[1] > 1 else call.size for call in calls)
    assert all(len(dialogue.samples) == 5 for dialogue in dialogues)
    assert len(starts) + own - len(dialogues) <= read <= len(starts) + own


@pytest.mark.parametrize("family", FAMILIES)
def test_a_template_that_rewrites_a_turn_costs_only_what_it_changes(family):
    model, dialogue = tiny.model(family), Scripted(OPENINGS[0], [[7, 8, 9, 6]] * 4, forgets=2)
    with calls_of(model) as calls:
        played(model, [dialogue], max_tokens=3, stops=[])
    read = sum(call.size for call in calls) - 5 * 2  # Each answer but for its last token.
    # A state that cannot go back is copied from the first time that this would have helped.
    again = 0 if family == "llama" else len(OPENINGS[0]) - 2
    assert read == len(OPENINGS[0]) + 4 * 4 + again


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_does_not_depend_on_its_neighbours(family):
    model = tiny.model(family)
    together = played(model, episodes())
    assert len({tuple(turns[-1]) for turns in together}) == len(together)
    assert played(model, episodes()[4:5], numbers=[4]) == together[4:5]


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [1, 2])
def test_an_answer_that_gives_way_goes_on_as_it_would_have(group_size):
    model, options = tiny.model(), {"max_tokens": 400, "stops": [], "temperature": 1}
    prompts = [opening for opening in OPENINGS for _ in range(group_size)]
    expected = answers(model, prompts, **options)
    room = layout_of(model).batch_bytes(len(prompts), group_size, 47, length=300)
    with calls_of(model) as calls:
        assert answers(model, prompts, room=room, **options) == expected
    assert max(map(len, calls)) == len(prompts)
    assert sum(call.size for call in calls) > 400 * len(prompts) + 200


def test_a_finished_sequence_makes_room_for_the_next():
    model, prompts = tiny.model(), [[5 + number] for number in range(12)]
    with calls_of(model) as calls:
        found = answers(model, prompts, at_once=4, temperature=1, max_tokens=200, stops=OFTEN[:4])
    in_waves = sum(max(map(len, found[first : first + 4])) for first in (0, 4, 8))
    assert max(len(call) for call in calls) == 4
    assert len(calls) < 0.8 * in_waves


def test_a_group_holds_one_copy_of_its_prompt():
    model, prompt = tiny.model(num_hidden_layers=16), [7, 8, 9] * 200
    one_copy, live = layout_of(model).bytes_for_a_token * len(prompt), mx.get_active_memory()
    held = []

    def note(_):
        mx.synchronize()
        held.append(mx.get_active_memory() - live)

    with calls_of(model) as calls:
        answers(model, [prompt] * 12, at_once=9, on_tokens=note, tile_tokens=256)
    assert one_copy < max(held) < 1.3 * one_copy
    assert sum(call.size for call in calls if call.shape[1] > 1) == len(prompt) - 1


@pytest.mark.parametrize(("heads", "queries"), [(4, [8, 3]), (14, [4, 4, 3])])
def test_a_group_attends_in_calls_that_metals_decoding_kernel_takes(monkeypatch, heads, queries):
    def noting(queries, *arguments, **options):
        seen.append(queries.shape[2])
        return attend(queries, *arguments, **options)

    model = tiny.model(num_attention_heads=heads, num_key_value_heads=2, head_dim=8)
    seen, attend, dialogues = [], mx.fast.scaled_dot_product_attention, episodes(11, turns=1)[:11]
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", noting)
    played(model, dialogues, max_tokens=2, stops=[])
    assert seen[-len(queries) :] == queries
    assert_sampled_in_context(model, dialogues)


def later(seconds):
    future = Future()
    threading.Timer(seconds, future.set_result, [None]).start()
    return future


@pytest.mark.slow
def test_the_time_that_quick_tools_take_changes_no_batch(monkeypatch):
    monkeypatch.setattr(pending, "PATIENCE_SECONDS", 60)
    model, rng, runs = tiny.model(dtype=mx.bfloat16), np.random.default_rng(0), []
    for tool in (finished, lambda: later(rng.uniform(0, 0.2))):
        dialogues = episodes(tool=tool)
        with calls_of(model) as calls:
            played(model, dialogues, max_tokens=60, stops=OFTEN[:8])
        logprobs = [sample.logprobs.tolist() for each in dialogues for sample in each.samples]
        runs.append(([call.tolist() for call in calls], logprobs))
    assert runs[0] == runs[1]


@pytest.mark.slow
def test_others_go_on_while_a_tool_is_slow(monkeypatch):
    def slow_tool():
        stuck.append(Future())
        return stuck[0]

    def note(_):
        if len(dialogues[-1].samples) == 2 and not stuck[0].done():
            assert len(dialogues[0].samples) == 1
            stuck[0].set_result(None)

    monkeypatch.setattr(pending, "PATIENCE_SECONDS", 0.05)
    model, stuck, dialogues = tiny.model(), [], episodes()
    dialogues[0]._tool = lambda: finished() if stuck else slow_tool()
    assert played(model, dialogues, on_tokens=note) == played(model, episodes())


def test_ctrl_c_ends_a_wait():
    def hanging():
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        return Future()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            played(tiny.model(), [Scripted([5], [[6]], tool=hanging)])
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.fixture
def session(config):
    settings = config | {"data": None, "tile_tokens": 64, "max_seq_length": 1024}
    trainer = mlxtune.Trainer(settings, quiet=True)
    yield trainer.session


def conversed(session, dialogues, max_tokens=6):
    session.converse(dialogues, Sampling(max_tokens, temperature=1, top_p=1, top_k=0, seed=3))
    return [dialogue.tokens for dialogue in dialogues]


@pytest.mark.parametrize("message", [WATCHDOG, NO_MEMORY])
@pytest.mark.parametrize(("name", "at"), [("async_eval", 20), ("synchronize", 1), ("eval", 25)])
def test_a_failure_loses_no_answer_and_repeats_none(session, monkeypatch, message, name, at):
    expected = conversed(session, episodes())
    gpu = FailingGpu(monkeypatch, lambda call: call == at, message, names=[name])

    def arming():
        gpu.is_armed = True
        return finished()

    assert conversed(session, episodes(tool=arming)) == expected
    assert gpu.failures == 1


def test_a_dialogues_own_error_is_not_taken_for_the_devices(session):
    def failing():
        raise MemoryError

    dialogue = Scripted([5], [[6]], tool=failing)
    with pytest.raises((MemoryError, mlxtune.OutOfMemoryError)):
        conversed(session, [dialogue, Scripted([7], [])])
    assert len(dialogue.samples) == 1


def test_a_conversation_that_outgrows_its_allowance_keeps_its_cache(session):
    def counting(table, tokens):
        read.append(tokens.size)
        return original(table, tokens)

    dialogues, read = episodes(result_lengths=[150]), []
    conversed(session, episodes(result_lengths=[150]))  # The plan measures each length once.
    table = embedding_table(session.model)
    with intercept([table], counting):
        conversed(session, dialogues)
    assert sum(read) <= sum(len(dialogue.tokens[-1]) for dialogue in dialogues)
    assert_sampled_in_context(session.model, dialogues)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("group_size", [1, 6])
def test_conversations_stay_within_their_allowance(family, group_size):
    def play(**options):
        dialogues = episodes(group_size, turns=3, result_lengths=[150])
        while len(dialogues) < 12:
            dialogues.append(Scripted([5 + len(dialogues)] * 40, [[9] * 150] * 2))
        found.append(played(model, dialogues, max_tokens=4, tile_tokens=32, **options))

    model, found = tiny.model(family, num_hidden_layers=4, head_dim=64), []
    room = int(1.3 * layout_of(model).line_bytes(360))
    reading = peak(lambda: answers(model, [[5] * 360], tile_tokens=32))
    assert peak(lambda: play(room=room)) < room + reading // 2 < peak(play)
    assert found[0] == found[1]
