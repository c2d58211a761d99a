"""The example that trains on a game of TextArena's."""

import json
from pathlib import Path

import pytest
import textarena

from examples.textarena_game import generate
from examples.textarena_game.game import Game
from tests import scripted
from tests.runs import metrics

CONFIG = "examples/textarena_game/config.yaml"


def test_the_data_is_what_its_generator_writes():
    files = generate.files()
    assert {name: (generate.FOLDER / name).read_text() for name in files} == files


def test_the_adapter_passes_on_hints_and_a_win():
    game = Game()
    assert "Guess The Number" in game.reset(seed=3)
    secret = game.game.game_number
    assert game.step(f"[{secret + 1}]") == ("The target number is lower.", 0, False)
    assert game.step(f"It is [{secret}].")[1:] == (1, True)


@pytest.mark.slow
def test_the_game_trains_a_tiny_model_with_textarenas_own_rewards(cli, tmp_path):
    model = scripted.save(tmp_path / "model", ["[4]", "[11]", "[17]", "pass"], chooses=True)
    run = tmp_path / "run"
    flags = "--model", model, "--adapter-path", run, "--iters", 2, "--batch-size", 1
    code, _, said = cli("train", "-c", CONFIG, *flags, "--val-batches", 1)
    assert code == 0, said
    assert all(step["grad_norm"] > 0 for step in metrics(run, "step"))

    episodes = [json.loads(line) for line in (run / "rollouts.jsonl").read_text().splitlines()]
    assert len(episodes) == 16
    for episode in episodes:
        file, _, line = episode["row"].rpartition(":")
        row = json.loads(Path(file).read_text().splitlines()[int(line) - 1])
        game = textarena.make("GuessTheNumber-v0")
        game.reset(num_players=1, seed=row["seed"])
        moves = [each["content"] for each in episode["messages"] if each["role"] == "assistant"]
        assert [game.step(move)[0] for move in moves] == [False] * (len(moves) - 1) + [True]
        assert episode["reward"] == pytest.approx(game.close()[0][0])

    scoring = "eval", run, "--environment", "examples/textarena_game/game.py:Game", "--rows", 2
    result = json.loads(cli(*scoring, "--json")[1])
    assert (result["rows_available"], [*result["results"][1]["metrics"]]) == (16, ["Game"])
    assert result["data"] == "examples/textarena_game/data/valid.jsonl"  # Not "training rows".
