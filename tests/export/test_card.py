"""The model card, and the commands that an export ends with."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from tests import tiny


@pytest.fixture
def export(cli, tmp_path):
    """Export a run to a new folder. The function returns the card, and what was said."""

    def run(adapter):
        output = tmp_path / f"export-{len(list(tmp_path.iterdir()))}"
        code, _, said = cli("export", adapter, "--format", "peft", "--output", output)
        assert code == 0, said
        return huggingface_hub.ModelCard.load(output / "README.md"), said

    return run


def commands_in(text):
    return [shlex.split(line) for line in text.splitlines() if line.startswith("  ")]


def test_it_has_the_base_model_s_licence(train, config, export, tmp_path):
    model = tiny.save(tmp_path / "model")
    train(model=model, iters=1)
    card, said = export(config["adapter_path"])
    assert card.data.license is None
    assert "No licence was found" in said

    stated = {"license": "other", "license_name": "garden", "license_link": "https://example.org"}
    Path(model, "README.md").write_text(f"---\n{json.dumps(stated)}\n---\n# Base\n")
    card, said = export(config["adapter_path"])
    assert stated.items() <= card.data.to_dict().items()
    assert "licence, `garden`, applies" in card.text
    assert "No licence" not in said


@pytest.mark.slow
def test_it_has_the_evaluation_of_this_adapter_alone(train, config, cli, export, tmp_path):
    run = Path(config["adapter_path"])
    train(iters=2)
    base, tuned = json.loads(cli("eval", run, "--json")[1])["results"]
    card, _ = export(run)
    assert f"| base model | {base['loss']:.3f} |" in card.text
    assert f"| tuned | {tuned['loss']:.3f} |" in card.text
    assert str(tmp_path.parent) not in card.content

    card, said = export(run / "best")
    assert "| tuned |" not in card.text
    assert "another adapter" in said

    train(iters=3, resume=True)
    card, said = export(run)
    assert "| tuned |" not in card.text
    assert "trained further" in said


def test_a_damaged_evaluation_does_not_stop_the_export(train, config, export):
    train(iters=1)
    Path(config["adapter_path"], "evaluation.json").write_text("[1, ")
    assert "The card leaves out" in export(config["adapter_path"])[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["merged", "peft"])
def test_the_card_s_first_command_runs_in_the_folder(exported, kind, monkeypatch):
    output = exported(kind)[2]
    monkeypatch.delenv("PYTHONPATH", raising=False)  # The tests' own hides torch from a process.
    program, *arguments = commands_in((output / "README.md").read_text())[0]
    installed = Path(sys.executable).with_name(program)
    done = subprocess.run([installed, *arguments], cwd=output, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("kind", ["gguf", "gguf-adapter"])
def test_the_uploads_have_every_file_under_the_name_that_the_card_uses(exported, kind, tmp_path):
    _, said, output = exported(kind, system_prompt="Be brief.")
    uploads = {words[4]: Path(words[3]) for words in commands_in(said) if words[0] == "hf"}
    assert set(uploads.values()) == set(output.parent.iterdir())
    card = uploads.pop("README.md").read_text()
    assert set(uploads) <= {word for words in commands_in(card) for word in words}
    assert str(tmp_path.parent) not in card
