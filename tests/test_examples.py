"""The shipped data sets, configs and programs."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import yaml

from examples import policy_gradient
from examples.distillation import generate as distillation
from examples.feedback import generate as feedback
from examples.function_calling import generate as calls
from examples.lookup import generate as lookup
from examples.lookup import generate_calls as lookup_calls
from examples.lookup import parcels
from examples.persona import generate as persona
from examples.pictures import generate as pictures
from examples.preference import generate as pairs
from examples.rewards import generate as rewards
from tests.runs import metrics, of_kind
from tests.vision import tiny as tiny_vision


@pytest.mark.parametrize(
    "generate", [calls, pairs, persona, rewards, feedback, distillation, lookup, lookup_calls]
)
def test_a_data_set_is_what_its_generator_writes(generate):
    files = generate.files()
    assert {name: (generate.FOLDER / name).read_text() for name in files} == files
    texts = [text for name, text in files.items() if name.endswith(".jsonl")]
    rows = ([json.loads(line) for line in text.splitlines()] for text in texts)
    asked = [{str(row.get("prompt") or row["messages"][0]) for row in part} for part in rows]
    assert len(set().union(*asked)) == sum(map(len, asked))


def test_the_lookup_tool_answers_each_question_about_a_parcel_that_no_other_row_names():
    seen = set(re.findall(r"\d+", "".join(lookup_calls.files().values())))
    for name in lookup.ROWS:
        for line in (lookup.FOLDER / f"{name}.jsonl").read_text().splitlines():
            row = json.loads(line)
            question = row["prompt"][0]["content"]
            [code] = re.findall(r"\d+", question)
            [place] = [place for place in lookup.PLACES if place in question]
            assert f"{place}: {row['answer']}" in parcels.lookup(code).split(", ")
            assert code not in seen
            seen.add(code)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(Path("configs").glob("*.yaml")), ids=str)
def test_a_shipped_config_trains_a_tiny_model(path, train, config, one_block, tmp_path):
    settings = yaml.safe_load(path.read_bytes()) | {"iters": 8, "val_batches": 1}
    settings |= {key: config[key] for key in ("model", "adapter_path")}
    settings |= {"teacher": one_block} if "teacher" in settings else {}
    if "image_processor_kwargs" in settings:
        data = tmp_path / "data"
        pictures.generate(data)
        settings |= {"data": str(data), "model": tiny_vision.save(tmp_path / "model", "smolvlm")}
        del settings["epochs"], settings["steps_per_eval"]
    if "tools" in settings:  # Without the stage before it, only a near miss can earn a reward.
        del settings["resume_adapter_file"], settings["max_seq_length"]
        settings["rewards"].append("examples/rewards/closeness.py:closeness")
    events = train(**settings)
    first, last = of_kind(events, "validation")
    if "rewards" in settings:  # A random model finds no right answer, so only its gradients tell.
        assert all(step.grad_norm > 0 for step in of_kind(events, "step"))
    else:
        assert last.loss < first.loss


def test_the_focal_loss_falls(config, config_file, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["focal_loss.py", config_file()])
    runpy.run_path("examples/focal_loss.py", run_name="__main__")
    first, last = metrics(config["adapter_path"], "validation")
    assert last["loss"] < first["loss"] < first["metrics"]["cross_entropy"]


def test_the_policy_gradient_raises_its_reward(config):
    settings = {key: config[key] for key in ("model", "adapter_path")}
    settings["lora_parameters"] = {"keys": ["lm_head"]}  # A tiny random head allows little else.
    folder = policy_gradient.train(settings | {"learning_rate": 1e-2}, steps=20)
    rewards = [event["metrics"]["reward"] for event in metrics(folder, "log")]
    assert rewards[0] < 0.1 < 0.9 < min(rewards[-5:])
    assert len(Path(policy_gradient.__file__).read_text().splitlines()) < 50
