"""GRPO on episodes of several turns: what rewards get, what trains, and how an episode ends."""

import json
import time
from pathlib import Path

import numpy as np
import pytest

import mlxtune
from mlxtune.errors import InputError
from mlxtune.events import Step
from mlxtune.session.session import Session
from tests import scripted
from tests.runs import of_kind, weights

CALL = '<tool_call>\n{"name": "look", "arguments": {"key": "a"}}\n</tool_call>'
BAD_CALL = '<tool_call>\n{"name": "peek", "arguments": {}}\n</tool_call>'
ROWS = [{"prompt": [{"role": "user", "content": f"Is {n} even?"}], "n": n} for n in range(4)]


def look(key: str) -> str:
    """Look a key up.

    Args:
        key: The key.
    """
    return f"FOUND {key}"


def after_a_call(completions, **_):
    """It rewards the answer yes, if a call came first."""
    return [float(len(each) > 1 and each[-1]["content"] == "yes") for each in completions]


class Guessing:
    """A game of three moves, in which each yes earns a point."""

    def reset(self, **row):
        self.moves = 0
        return "Go."

    def step(self, reply):
        self.moves += 1
        return f"MOVE {self.moves}", float(reply == "yes"), self.moves == 3


@pytest.fixture(scope="module")
def chooser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "chooser"
    return scripted.save(folder, [CALL, BAD_CALL, "yes", "nope"], chooses=True)


@pytest.fixture
def settings(chooser, tmp_path):
    return {
        "model": chooser,
        "adapter_path": str(tmp_path / "run"),
        "objective": "grpo",
        "chat_template": "chatml",
        "iters": 2,
        "batch_size": 2,
        "num_generations": 8,
        "max_completion_length": 4,
        "max_seq_length": 1500,
        "max_turns": 3,
        "learning_rate": 1e-3,
    }


@pytest.fixture
def run(settings):
    def run(callbacks=(), changes=(), **arguments):
        events = []
        if "environment_factory" not in arguments:
            arguments = {"tools": [look], "rewards": [after_a_call]} | arguments
        arguments.setdefault("train_data", ROWS)
        config = settings | dict(changes)
        mlxtune.train(config, [events.append, *callbacks], quiet=True, **arguments)
        return of_kind(events, "step")

    return run


@pytest.fixture
def trained(monkeypatch):
    """Each row that has trained."""
    rows, real = [], Session.forward_backward

    def noting(session, batch, *arguments):
        rows.extend(batch)
        return real(session, batch, *arguments)

    monkeypatch.setattr(Session, "forward_backward", noting)
    return rows


def episodes_of(settings):
    with Path(settings["adapter_path"], "rollouts.jsonl").open() as file:
        return [json.loads(line) for line in file]


def test_rewards_get_the_whole_conversation_and_only_sampled_tokens_train(
    run, settings, trained, chooser
):
    def noting(completions, log_extra, **arguments):
        seen.extend(completions)
        log_extra("length", np.array([len(each) for each in completions]))
        return after_a_call(completions)

    seen = []
    steps = run(rewards=[noting])
    assert {message["role"] for each in seen for message in each} == {"assistant", "tool"}
    results = [m["content"] for each in seen for m in each if m["role"] == "tool"]
    assert "FOUND a" in results
    assert any("peek" in result for result in results)

    tokenizer = mlxtune.load(settings["adapter_path"]).tokenizer
    examples = [row.examples[0] for row in trained]
    assert any("FOUND a" in tokenizer.decode(each.tokens.tolist()) for each in examples)
    learned = {tokenizer.decode([t]) for each in examples for t in each.tokens[each.weights != 0]}
    assert learned == {CALL, BAD_CALL, "yes", "nope", "</s>"}

    episodes = episodes_of(settings)
    assert [each["messages"][each["prompt_messages"] :] for each in episodes] == seen
    assert [each["extra"] for each in episodes] == [{"length": len(each)} for each in seen]
    assert [each["rewards"] for each in episodes] == [{"noting": r} for r in after_a_call(seen)]
    first = [m for each in seen[:16] for m in each]
    calls = [m for m in first if m["role"] == "tool"]
    figures = steps[0].metrics
    assert figures["turns"] == (len(first) - len(calls)) / 16
    assert figures["calls"] == len(calls) / 16
    assert figures["failed_calls_share"] == pytest.approx(
        np.mean([m["name"] == "peek" for m in calls])
    )


def test_an_episode_ends_at_max_turns_and_its_last_call_does_not_run(run, settings):
    run(changes={"max_turns": 2})
    episodes = episodes_of(settings)
    assert {(each["turns"], each["calls"], each["finish_reason"]) for each in episodes} == {
        (1, 0, "stop"),
        (2, 1, "stop"),
        (2, 1, "max_turns"),
    }
    assert all(each["messages"][-1]["role"] == "assistant" for each in episodes)


def test_an_episode_ends_where_the_context_is_full(run, settings, trained):
    def look(key: str) -> str:
        """Look a key up.

        Args:
            key: The key.
        """
        return "x" * 600

    run(tools=[look], changes={"max_turns": 50, "iters": 3})
    assert max(row.length for row in trained) <= settings["max_seq_length"]
    full = [each for each in episodes_of(settings) if each["finish_reason"] == "length"]
    assert full
    assert all("tool_calls" in each["messages"][-1] for each in full)


@pytest.mark.slow
def test_a_game_needs_no_data_and_no_other_reward_and_is_learned(run, settings):
    changes = {"iters": 6, "learning_rate": 2e-4, "max_seq_length": 200}
    steps = run(environment_factory=Guessing, train_data=None, changes=changes)
    assert steps[0].metrics["reward"] < 1.5 < 2.5 < steps[-1].metrics["reward"]
    for episode in episodes_of(settings):
        said = [message["content"] for message in episode["messages"]]
        assert said[::2] == ["Go.", "MOVE 1", "MOVE 2"]
        assert episode["rewards"] == {"Guessing": said.count("yes")}


def test_a_games_last_allowed_move_is_rewarded_and_functions_see_the_environment(run, settings):
    def moves(environments, **_):
        return [each.moves for each in environments]

    run(environment_factory=Guessing, rewards=[moves], changes={"max_turns": 2})
    for episode in episodes_of(settings):
        yeses = [message["content"] for message in episode["messages"]].count("yes")
        assert (episode["reward"], episode["finish_reason"]) == (2 + yeses, "max_turns")


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"num_iterations": 2, "grad_accumulation_steps": 2}])
def test_resuming_is_exact(run, settings, tmp_path, changes):
    def stop(event):
        if isinstance(event, Step) and event.iter == 3:
            raise KeyboardInterrupt

    changes = changes | {"iters": 8}
    run(changes=changes)
    whole, episodes = weights(settings["adapter_path"]), episodes_of(settings)
    settings["adapter_path"] = str(tmp_path / "stopped")
    with pytest.raises(KeyboardInterrupt):
        run([stop], changes)
    run(changes=changes | {"resume": True})
    resumed = weights(settings["adapter_path"])
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)
    assert episodes_of(settings) == episodes


@pytest.mark.slow
def test_a_tool_that_hangs_raises_or_floods_loses_nothing(run, settings):
    def look(key: str) -> str:
        """Look a key up.

        Args:
            key: The key.
        """
        return next(troubles, lambda: "fine")()

    troubles = iter([lambda: time.sleep(3600), lambda: 1 / 0, lambda: "x" * 10**8])
    steps = run(tools=[look], changes={"tool_timeout": 0.5, "iters": 3})
    episodes = episodes_of(settings)
    assert (len(steps), len(episodes)) == (3, 48)
    results = " ".join(m["content"] for e in episodes for m in e["messages"] if m["role"] == "tool")
    assert all(text in results for text in ("division by zero", "0.5 seconds", "fine"))
    assert len(results) < 10**5


def test_a_row_needs_no_prompt_if_reset_writes_one(run, settings):
    class Numbered(Guessing):
        def reset(self, n):
            return super().reset() if n < 2 else None

    run(environment_factory=Numbered, train_data=[{"n": 0}, {"n": 1}])
    assert episodes_of(settings)[0]["messages"][0] == {"role": "user", "content": "Go."}
    with pytest.raises(InputError, match=r"train_data\[1\]: the prompt is empty"):
        run(environment_factory=Numbered, train_data=[{"n": 0}, {"n": 2}])


def test_tools_need_grpo_and_grpo_needs_a_reward(run):
    with pytest.raises(InputError, match="needs rewards"):
        run(rewards=None)
    with pytest.raises(InputError, match="set objective: grpo"):
        mlxtune.Trainer({}, tools=[look])
