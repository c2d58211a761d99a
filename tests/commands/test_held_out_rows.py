"""A run knows its rows by their content, so that what is scored as held out was never trained."""

import csv
import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import mlxtune
from mlxtune.session.loss_runner import LossRunner
from tests import tiny


def rows(numbers):
    return [{"prompt": f"Q{n}?", "completion": f"A{n}"} for n in numbers]


@pytest.fixture
def file(tmp_path):
    return Path(tiny.write_jsonl(tmp_path / "rows.jsonl", rows(range(20))))


@pytest.fixture
def config(config, one_block, file):
    settings = {"model": one_block, "data": str(file), "valid_fraction": 0.2, "batch_size": 8}
    return config | settings | {"iters": 3}


@pytest.fixture
def trained(monkeypatch, one_block):
    """The prompts that have been trained on."""
    found, forward_backward = set(), LossRunner.forward_backward
    tokenizer = AutoTokenizer.from_pretrained(one_block)

    def watch(self, batch, *others):
        texts = (tokenizer.decode(row.examples[0].tokens.tolist()) for row in batch)
        found.update(text[text.index("Q") : text.index("?") + 1] for text in texts)
        return forward_backward(self, batch, *others)

    monkeypatch.setattr(LossRunner, "forward_backward", watch)
    return found


@pytest.fixture
def scored(cli, config):
    def run(*arguments, run=config["adapter_path"]):
        code, shown, said = cli("eval", run, *arguments, "--json", "--max-tokens", 1)
        assert code == 0, said
        return sorted(answer["prompt"] for answer in json.loads(shown)["answers"])

    return run


def test_they_stay_held_out_when_the_file_is_edited(train, config, file, trained, scored):
    loss = [e.loss for e in train() if e.event == "validation"][-1]
    held = scored()
    assert (len(held), len(trained)) == (4, 16)
    assert trained.isdisjoint(held)
    tiny.write_jsonl(file, [row | {"id": 1} for row in rows([77, *range(19, -1, -1), 78])])
    assert scored() == scored("--system-prompt", "Be brief.") == held
    tested = mlxtune.train({"adapter_path": config["adapter_path"], "test": True}, quiet=True)
    assert tested.test_loss == pytest.approx(loss, rel=1e-5)
    tiny.write_jsonl(file, [row | {"completion": "Corrected."} for row in rows(range(20))])
    assert scored() == held


def test_a_file_without_them_is_refused(train, config, file, cli):
    train()
    tiny.write_jsonl(file, rows(range(30, 50)))
    code, _, said = cli("eval", config["adapter_path"])
    assert code == 2
    assert "no row left" in said


def test_a_row_that_comes_twice_is_on_one_side(train, file, trained, scored):
    tiny.write_jsonl(file, rows([*range(10), *range(9, -1, -1)]))
    train()
    held = scored()
    assert len(held) == 4
    assert trained.isdisjoint(held)


def test_a_continued_run_does_not_swap_them(train, config, file, trained, scored, tmp_path):
    train()
    held = scored()
    tiny.write_jsonl(file, rows([*range(30, 35), *range(20)]))
    further = {
        "adapter_path": str(tmp_path / "next"),
        "resume_adapter_file": config["adapter_path"],
        "seed": 5,
    }
    train(**further)
    Path(config["adapter_path"], "rows.safetensors").unlink()
    train(**further, resume=True, iters=5)
    later = scored(run=further["adapter_path"])
    assert set(held) < set(later)
    assert len(later) == 5
    assert trained.isdisjoint(later)


def test_trained_rows_are_left_out_of_other_files(train, trained, scored, tmp_path):
    train()
    other = tmp_path / "other.csv"
    with other.open("w") as output:
        writer = csv.DictWriter(output, ["prompt", "completion"])
        writer.writeheader()
        writer.writerows(rows(range(22)))
    assert scored("--data", other) == sorted({f"Q{n}?" for n in range(22)} - trained)


def test_training_rows_are_never_called_held_out(train, config, cli):
    train(valid_fraction=0)
    shown = cli("eval", config["adapter_path"], "--max-tokens", 1)[1]
    assert "Scored 20 rows from the training rows in" in shown


def test_a_run_without_a_list_of_rows_refuses_an_edited_file(stored_copy, cli):
    stored_copy("chats3")
    assert cli("eval", "run", "--max-tokens", 1)[0] == 0
    tiny.write_jsonl(Path("new.jsonl"), rows([1]))
    Path("data.jsonl").write_text(Path("new.jsonl").read_text() + Path("data.jsonl").read_text())
    code, _, said = cli("eval", "run", "--max-tokens", 1)
    assert code == 2
    assert "data.jsonl has changed" in said


def test_resuming_with_new_data_names_the_way_to_go_on(train, config, file):
    train()
    tiny.write_jsonl(file, rows(range(25)))
    with pytest.raises(mlxtune.InputError, match=f"resume_adapter_file: {config['adapter_path']}"):
        train(resume=True, iters=5)


@pytest.mark.parametrize("numbers", [range(1, 21), [*range(19), 50]])
def test_a_sweep_refuses_other_rows(cli, config_file, file, numbers):
    sweep = "sweep", "-c", config_file(iters=2), "--grid", "learning_rate=1e-4,1e-3"
    assert cli(*sweep)[0] == 0
    tiny.write_jsonl(file, rows(numbers))
    code, _, said = cli(*sweep)
    assert code == 2
    assert "has changed since the sweep began" in said
