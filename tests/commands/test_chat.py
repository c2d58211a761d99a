"""`mlxtune chat`, and the samples that a run answers as it goes."""

import io
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mlxtune.session.session import Session
from tests import tiny
from tests.commands.conftest import chat
from tests.runs import metrics, of_kind, weights
from tests.training.test_resume import PowerCutError, fail_at


def test_the_adapter_answers_and_the_base_does_not(taught, cli):
    asking = "chat", taught["adapter_path"], "--prompt", "61 cat", "--max-tokens", 9
    assert cli(*asking) == (0, "meow\n", "")
    code, out, said = cli(*asking, "--base")
    assert code == 0
    assert "meow" not in out
    assert "cut off" in said
    assert all(character.isprintable() or character in "\n\t" for character in out)


@pytest.fixture
def prompts(monkeypatch):
    """The texts that the model gets."""

    sample = Session.sample
    found = []

    def noting(self, prompts, *rest):
        found.extend(map(self.data.encoder.tokenizer.decode, prompts))
        return sample(self, prompts, *rest)

    monkeypatch.setattr(Session, "sample", noting)
    return found


class Screen(io.StringIO):
    """A standard output that notes what has been shown at each flush."""

    def __init__(self):
        super().__init__()
        self.states = []

    def flush(self):
        self.states.append(self.getvalue())


def test_a_conversation_streams_remembers_and_is_reset(taught, cli, prompts, monkeypatch):
    screen = Screen()
    monkeypatch.setattr(sys, "stdout", screen)
    lines = ["3 cat", "", "4 cat", "x" * 5000, "/reset", "5 cat", "/quit", "never"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    code, _, said = cli("chat", taught["adapter_path"], "--max-tokens", 9)
    out = screen.getvalue()
    assert code == 0
    assert out.startswith("meow\n")
    assert out.endswith("\nmeow\n")
    assert {"m", "me", "meo", "meow"} <= set(screen.states)
    assert ["meow" in prompt for prompt in prompts] == [False, True, False]
    assert "the limit is 4,096" in said
    assert "max_seq_length" not in said


def test_a_full_context_is_not_blamed_on_a_setting(train, config, cli, tmp_path):
    model = tiny.save(tmp_path / "short", num_hidden_layers=1, max_position_embeddings=48)
    never_stops = {"train_on": "all", "iters": 1}
    train(model=model, train_data=[chat("a", "b")], val_batches=0, **never_stops)
    for length, exit_code in ((26, 0), (60, 2)):
        code, _, said = cli("chat", config["adapter_path"], "--prompt", "x" * length)
        assert code == exit_code
        assert "the model's context" in said
        assert "max_seq_length" not in said
        assert "--max-tokens" not in said


def test_it_uses_the_template_and_the_system_prompt_of_training(train, config, cli, prompts):
    file = Path(config["adapter_path"]).with_name("t.jinja")
    file.write_text("{% for m in messages %}[{{ m.content }}]</s>{% endfor %}")
    train(train_data=[chat("a", "b")], chat_template=str(file), system_prompt="Be.", iters=1)
    file.unlink()
    assert cli("chat", config["adapter_path"], "--prompt", "hi", "--max-tokens", 1)[0] == 0
    assert prompts == ["<s>[Be.]</s>[hi]</s>"]


def test_samples_are_answered_at_each_validation(taught, cli, config_file, config):
    settings = {key: taught[key] for key in taught.keys() - {"adapter_path", "iters"}}
    settings |= {"resume_adapter_file": taught["adapter_path"], "learning_rate": 1e-5}
    file = config_file(**settings, sample_prompts=2, steps_per_eval=3, report_to="tensorboard")
    code, out, said = cli("lora", "-c", file)
    samples = metrics(config["adapter_path"], "sample")
    assert [(s["iter"], s["number"]) for s in samples] == [
        (i, n) for i in (0, 3, 4) for n in (1, 2)
    ]
    assert {sample["answer"] for sample in samples} == {"meow"}
    assert {sample["expected"] for sample in samples} <= {"meow", "purr"}
    assert (code, out.count(f"Prompt: {samples[0]['prompt']}\n")) == (0, 3)
    assert "The run has 4 iterations, which is 0.167 epochs of 48 rows." in said
    assert "It fits, in " in said
    assert f"mlxtune chat {config['adapter_path']}" in said
    board = EventAccumulator(f"{config['adapter_path']}/tensorboard").Reload()
    assert samples[0]["answer"].encode() in board.Tensors("samples/1")[0].tensor_proto.string_val[0]


def test_samples_neither_change_a_run_nor_repeat_after_a_resume(train, config):
    settings = {"lora_parameters": {"dropout": 0.2}, "steps_per_eval": 2}
    train(**settings)
    plain = weights(config["adapter_path"])
    settings |= {"sample_prompts": ["abc"], "sample_max_tokens": 3}
    with pytest.raises(PowerCutError):
        train([fail_at(2, "validation")], **settings)
    assert [s.iter for s in of_kind(train(**settings, resume=True), "sample")] == [2, 4]
    assert [s["iter"] for s in metrics(config["adapter_path"], "sample")] == [0, 2, 4]
    assert all(mx.array_equal(plain[k], v) for k, v in weights(config["adapter_path"]).items())


def test_a_number_of_samples_needs_a_validation_set(cli, config_file, tmp_path):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.texts(4))
    code, _, said = cli("lora", "-c", config_file(data=data, sample_prompts=2))
    assert code == 2
    assert "Set valid_fraction" in said
