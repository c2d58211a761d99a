"""`mlxtune chat` keeps its cache between turns, and answers as if it read everything again."""

import io
import sys

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.generation import prefill
from mlxtune.generation.conversation_cache import ConversationCache
from mlxtune.generation.sampler import Sampling
from mlxtune.session.session import Session
from tests import tiny
from tests.commands.conftest import chat
from tests.sampling import greedy

FAMILIES = ["llama", "gemma3_text", "qwen3_5"]  # Plain attention, a window, and a recurrent state.
# The history has no trace of the tag with which each answer is asked for.
FORGETFUL = tiny.TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<open>{% endif %}")
GREEDY = Sampling(max_tokens=6, temperature=0, top_p=1, top_k=0, seed=0)


@pytest.fixture
def read(monkeypatch):
    """How many tokens each tile of a prompt has."""
    widths = []
    forward = prefill.forward

    def counted(model, tokens, *rest):
        widths.append(tokens.shape[1])
        return forward(model, tokens, *rest)

    monkeypatch.setattr(prefill, "forward", counted)
    return widths


@pytest.fixture
def run_of(train, config, tmp_path):
    def trained(family, template=tiny.TEMPLATE):
        model = tiny.save(tmp_path / family, family, template)
        train(model=model, train_data=[chat("a", "b")], val_batches=0, iters=1)
        return config["adapter_path"]

    return trained


def ask(tuned, cache, prompt, settled=0, on_tokens=lambda answers: None):
    cache.settled = settled
    return tuned.session.sample([prompt], GREEDY, on_tokens, cache)[0].tokens.tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_is_read_only_from_where_it_leaves_the_last(run_of, read, family):
    tuned = mlxtune.load(run_of(family), quiet=True)
    cache = ConversationCache()
    first = list(range(10, 50))
    whole = ask(tuned, cache, first)
    going_on = [*whole, *range(60, 80)]
    changed = [*going_on[:60], *range(90, 100)]
    changed_again = [*going_on[:57], *range(100, 110)]
    unrelated = list(range(120, 140))
    can_trim = family == "llama"
    turns = [
        (going_on, 20),  # The answer's last token, and all new ones but the last.
        (changed, 9 if can_trim else 14),
        (changed_again, 9 if can_trim else 11),
        (unrelated, 19),
    ]
    for prompt, tokens_to_read in turns:
        read.clear()
        assert ask(tuned, cache, prompt, settled=55) == greedy(tuned.model, prompt, 6)
        assert sum(read) == tokens_to_read


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_template_that_rewrites_the_last_turn_costs_only_that_turn(
    run_of, cli, read, monkeypatch, family
):
    turns = []
    sample_each = Session.sample

    def checked(session, prompts, *rest):
        [prompt] = prompts
        read.clear()
        [sample] = sample_each(session, prompts, *rest)
        turns.append((len(prompt), sum(read)))
        assert sample.tokens.tolist() == greedy(session.model, prompt, 5)
        return [sample]

    monkeypatch.setattr(Session, "sample", checked)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one cat\ntwo cats\nthree cats\n"))
    assert cli("chat", run_of(family, FORGETFUL), "--max-tokens", 5)[0] == 0
    (first, _), (second, read_second), (third, read_third) = turns
    assert read_second == second - 1 - (first - len("<open>"))
    assert read_third == third - 1 - (second - len("<open>"))


def test_an_answer_that_ends_in_a_stop_is_not_read_again(taught, cli, read, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("3 cat\n4 cat\n"))
    assert cli("chat", taught["adapter_path"], "--max-tokens", 9)[1].startswith("meow\n")
    assert sum(read) == 2 * len("_^user\n3 cat$\n^assistant")  # One token for each character.


def test_a_turn_that_fails_leaves_no_broken_cache(run_of):
    def interrupt(answers):
        if len(answers[0]) == 3:
            raise KeyboardInterrupt

    tuned = mlxtune.load(run_of("qwen3_5"), quiet=True)
    cache = ConversationCache()
    prompt = [*ask(tuned, cache, list(range(10, 30)), settled=15), 7, 8, 9]
    with pytest.raises(KeyboardInterrupt):
        ask(tuned, cache, prompt, on_tokens=interrupt)
    assert ask(tuned, cache, prompt) == greedy(tuned.model, prompt, 6)


def test_the_cache_counts_once_in_the_budget_and_its_copy_gives_way(run_of, read, monkeypatch):
    tuned = mlxtune.load(run_of("gemma3_text"), quiet=True)
    guard, cache = tuned.session.guard, ConversationCache()
    prompt = [*ask(tuned, cache, list(range(10, 250)), settled=200), 7, 8]
    length = len(prompt) + GREEDY.max_tokens
    monkeypatch.setattr("mlxtune.plan.guard.reading_bytes", lambda *_: 0)
    mx.synchronize()
    without_cache = mx.get_active_memory() - cache.nbytes

    def leave_room_for(tokens):
        room = guard.cache_layout.line_bytes(tokens) + 2000
        monkeypatch.setattr(guard, "_room", lambda _: room + without_cache - mx.get_active_memory())
        read.clear()

    leave_room_for(2 * length)
    assert ask(tuned, cache, prompt, settled=240) == greedy(tuned.model, prompt, 6)
    assert sum(read) == 2
    leave_room_for(length)
    assert ask(tuned, cache, prompt, settled=240) == greedy(tuned.model, prompt, 6)
    assert not cache.copied_at
