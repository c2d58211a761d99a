"""`eval` and `chat` with tools and environments, and that their code runs only if it is named."""

import io
import json
import shlex
import shutil
import sys

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.config import load_config
from mlxtune.errors import InputError
from mlxtune.session.session import Session
from tests import scripted, tiny
from tests.agents.test_training import CALL, Guessing, look

# After a tool's result, the prompt ends in the token that the model's answer follows.
CALLING = tiny.TEMPLATE + "{% if messages[-1].role == 'tool' %}<|result|>{% endif %}"
ROWS = [{"prompt": [{"role": "user", "content": f"Row {n}?"}], "answer": "yes"} for n in range(4)]
CODE = '''
from pathlib import Path

with Path(__file__).with_name("loads").open("a") as file:
    file.write("x")
looked = []

def look(key: str) -> str:
    """Look a key up.

    Args:
        key: The key.
    """
    print("looking")
    looked.append(key)
    return f"FOUND {key}"

def has_looked(completions):
    return [float(bool(looked) and each[1]["content"] == "FOUND a") for each in completions]

def varied(completions):
    return list(range(len(completions)))

class Tally:
    def reset(self, **row):
        self.count = 0
        return " Count."

    def look(self, key: str) -> int:
        """Count a look.

        Args:
            key: The key.
        """
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count + 0.5
'''


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model that calls `look`, and answers yes once it has the result."""
    folder = tmp_path_factory.mktemp("models") / "caller"
    scripted.save(folder, [CALL, "<|result|>", "yes"], CALLING)
    weights = mx.load(str(folder / "model.safetensors"))
    head = weights["lm_head.weight"]
    head[:, 1] = 10 * (mx.arange(tiny.VOCABULARY) == tiny.EOS)  # It stops after the call.
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "my tools.py"
    path.write_text(CODE)
    return path


@pytest.fixture
def loads(code):
    """Tells how often the file has run since the last look."""

    def count():
        file = code.with_name("loads")
        times = len(file.read_text()) if file.exists() else 0
        file.unlink(missing_ok=True)
        return times

    return count


@pytest.fixture(scope="module")
def settings(caller, tmp_path_factory):
    data = tmp_path_factory.mktemp("rows")
    tiny.write_jsonl(data / "train.jsonl", ROWS[:2])
    tiny.write_jsonl(data / "valid.jsonl", ROWS[2:])
    grpo = {"objective": "grpo", "num_generations": 2, "max_completion_length": 4, "max_turns": 3}
    return grpo | {"model": caller, "data": str(data), "iters": 1, "batch_size": 1}


def varied(completions):
    return list(range(len(completions)))


@pytest.fixture(scope="module")
def trained(settings, code, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "tools"
    named = {"tools": f"{code}:look", "rewards": ["exact", f"{code}:varied"]}
    mlxtune.train(settings | named | {"adapter_path": str(run)}, quiet=True)
    return run


@pytest.fixture
def run(trained, tmp_path, loads):
    loads()
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.slow
def test_eval_plays_whole_episodes(run, code, cli, loads):
    flags = "--tools", f"{code}:look", "--metric", "exact", f"{code}:has_looked"
    status, out, said = cli("eval", run, *flags, "--json")
    assert (status, loads()) == (0, 1), said
    result = json.loads(out)
    for entry in result["results"]:
        assert entry["metrics"] == {"exact": 1, "has_looked": 1}
        assert entry["episodes"] == {"turns": 2, "calls": 1, "failed_calls_share": 0}
    assert result["answers"][0]["answers"] == [f"{CALL}\nyes"] * 2

    _, out, said = cli("eval", run, *flags[:4], "--max-turns", 1, "--json")
    assert json.loads(out)["results"][1]["metrics"] == {"exact": 0}
    assert "did not finish 2 episodes within --max-turns" in said


def test_a_stored_runs_tools_run_only_if_they_are_named(run, code, cli, loads, tmp_path):
    naming = shlex.join(["--tools", f"{code}:look"])
    resuming = "train", "--adapter-path", run, "--resume", "--iters", 2, "--rewards", "exact"
    for command in (("eval", run, "--metric", "exact"), resuming):
        status, _, said = cli(*command)
        assert (status, naming in said, "--tools null" in said) == (2, True, True)
    status, out, said = cli("chat", run, "--prompt", "Hi")
    assert (status, out, naming in said) == (0, f"{CALL}\n", True)
    status, out, _ = cli("eval", run, "--metric", "exact", "--tools", "null", "--json")
    assert (status, "episodes" in json.loads(out)["results"][1]) == (0, False)
    tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    files = "--data", tmp_path / "rows.jsonl", "--output", tmp_path / "out.jsonl"
    assert "which are not used here" in cli("predict", run, *files)[2]
    assert loads() == 0


def test_the_commands_that_a_run_prints_work(settings, code, cli, tmp_path, loads):
    named = {"environment": f"{code}:Tally", "rewards": f"{code}:varied"}
    (tmp_path / "run.yaml").write_text(json.dumps(settings | named))
    loads()
    status, out, said = cli("train", "-c", tmp_path / "run.yaml", "--adapter-path", tmp_path / "a")
    assert (status, loads()) == (0, 1), said
    lines = [line for line in (out + said).splitlines() if ": mlxtune " in line]
    scoring, chatting = (shlex.split(line.partition(": mlxtune ")[2]) for line in lines[-2:])
    result = json.loads(cli(*scoring, "--json")[1])
    assert result["results"][1]["metrics"] == {"varied": 0.5, "Tally": 1.5}
    assert cli(*chatting, "--prompt", "Hi") == (0, "yes\n", f" Count.\n{CALL}\nlook: 1\n")


def test_chat_keeps_its_environment_and_its_calls_until_reset(run, code, cli, monkeypatch):
    prompts, real = [], Session.sample_turn

    def noting(session, tokens, *rest):
        prompts.append(session.data.encoder.tokenizer.decode(tokens))
        return real(session, tokens, *rest)

    monkeypatch.setattr(Session, "sample_turn", noting)
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\nTwo\n/reset\nThree\n"))
    status, out, said = cli("chat", run, "--tools", "null", "--environment", f"{code}:Tally")
    assert (status, out) == (0, "yes\n" * 3)
    assert [line for line in said.splitlines() if "look:" in line] == [
        f"look: {count}" for count in (1, 2, 1)
    ]
    assert (prompts[2].count("tool\n1"), prompts[2].count(" Count.")) == (1, 1)
    assert "One" not in prompts[4]


def test_chat_plays_a_game_to_its_end(run, cli):
    game = "--tools", "null", "--environment", "tests/agents/test_training.py:Guessing"
    status, out, said = cli("chat", run, *game, "--prompt", "Hi")
    assert (status, out) == (0, f"{CALL}\n" * 3)
    assert said == "Go.\nMOVE 1\nMOVE 2\nThe episode's reward is 0.\n"


@pytest.mark.slow
def test_what_a_program_passed_has_to_be_passed_again(settings, tmp_path):
    run = str(tmp_path / "run")
    config = settings | {"adapter_path": run}
    mlxtune.train(config, tools=[look], rewards=[varied], quiet=True)
    with pytest.raises(InputError, match=r"trained with tools.*pass the same tools"):
        mlxtune.evaluate(run, metrics="exact", quiet=True)
    with pytest.raises(InputError, match="pass the same tools"):
        mlxtune.train(config | {"resume": True, "iters": 2}, rewards=[varied], quiet=True)

    def exact(**arguments):
        return mlxtune.evaluate(run, metrics="exact", quiet=True, **arguments)["results"][1]

    assert exact(tools=[look])["metrics"] == {"exact": 1}
    assert exact(tools=[])["metrics"] == {"exact": 0}
    assert exact(tools=[], environment_factory=Guessing)["episodes"]["turns"] == 3


def test_a_run_of_sft_makes_its_own_calls_in_eval(caller, code, cli, tmp_path):
    call = {"type": "function", "function": {"name": "look", "arguments": {"key": "b"}}}
    rest = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "FOUND b"},
        {"role": "assistant", "content": "yes"},
    ]
    rows = [{"messages": row["prompt"] + rest} for row in ROWS]
    config = {"model": caller, "adapter_path": str(tmp_path / "run"), "iters": 1, "batch_size": 1}
    mlxtune.train(config, train_data=rows[:2], valid_data=rows[2:], quiet=True)
    status, out, said = cli("eval", tmp_path / "run", "--tools", f"{code}:look", "--json")
    assert status == 0, said
    result = json.loads(out)["results"][1]
    assert (result["metrics"], result["episodes"]["calls"]) == ({"exact": 1}, 1)
    status, _, said = cli("eval", tmp_path / "run", "--max-turns", 3)
    assert (status, "max_turns is set, but nothing responds" in said) == (2, True)


def test_trls_limit_on_rounds_of_calls_is_one_turn_less():
    assert load_config({"objective": "grpo", "max_tool_calling_iterations": 2}).max_turns == 3
    assert load_config({"objective": "grpo", "max_tool_calling_iterations": None}).max_turns is None


@pytest.mark.parametrize(
    ("written", "told"),
    [
        ({"objective": "sft", "tools": "a.py:f"}, "Write objective: grpo, or remove tools"),
        ({"objective": "dpo", "environment": "a.py:E"}, "Write objective: grpo"),
        ({"objective": "grpo", "environment_factory": "a.E"}, "Write environment: FILE.py:CLASS"),
        ({"objective": "grpo", "max_tool_calling_iterations": -1}, "greater than or equal to 0"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(written, told):
    with pytest.raises(InputError, match=told):
        load_config(written)
