"""`mlxtune data`."""

import re
from pathlib import Path

import pytest

from tests import tiny


@pytest.mark.parametrize("streaming", [False, True])
def test_the_report(cli, config_file, tmp_path, streaming):
    model = tiny.save(tmp_path / "model")
    Path(model, "model.safetensors").unlink()
    chat = {"prompt": "[red]\x1b[2J", "completion": "yes"}
    tiny.write_jsonl(tmp_path / "d/train.jsonl", [chat, {"text": "a" * 98}, {"text": "shared"}])
    tiny.write_jsonl(tmp_path / "d/valid.jsonl", [{"text": "shared"}, {"text": "own"}])
    settings = {"model": model, "data": str(tmp_path / "d"), "streaming": streaming}
    file = config_file(train_on="assistant", max_seq_length=60, **settings)
    code, shown, _ = cli("data", "-c", file)
    assert code == 0
    assert "3 rows, 102 tokens, of which 70 (69%) are trained" in shown
    assert "Formats: prompt/completion (1), text (2)" in shown
    assert "Rows cut to 60 tokens: 1, losing 40 tokens" in shown
    assert re.search(r"also in the validation set: 1 \(.*train.jsonl:3\)", shown)
    assert re.search(r"57 to 60 +█+ 1", shown)
    assert "[red]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦yes<|im_end|>⟧" in shown
    assert "\x1b" not in shown


def test_trained_tokens_are_in_colour_on_a_terminal(cli, config_file, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32m⟦" in cli("data", "-c", config_file())[1]
