"""Whole runs on images: the tower's work, resuming, the plan, and the commands that follow."""

import json
import shutil
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image

import mlxtune
from mlxtune.agents.play import TurnLoop
from mlxtune.config import load_config
from mlxtune.frozen.store import HiddenStateStore
from mlxtune.image_tokens import images_in
from mlxtune.session.preview import preview
from mlxtune.text import printable
from tests.oracle import error
from tests.runs import metrics, of_kind, weights
from tests.tiny import write_jsonl
from tests.training.test_resume import PowerCutError, fail_at
from tests.vision.oracle import Oracle
from tests.vision.tiny import chat, picture

ANSWERS = ["x", "y", "z"]


def pet(number):
    return Image.new("RGB", (40, 32), ("red", "green", "blue")[number])


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    """Two questions about each of three pictures."""
    folder = tmp_path_factory.mktemp("pets")
    for number, name in enumerate(ANSWERS):
        pet(number).save(folder / f"{name}.png")
    for split, questions in {"train": ["Who?", "What?"], "valid": ["Who?"]}.items():
        rows = [
            {"image": f"{name}.png", "prompt": question, "completion": name}
            for name in ANSWERS
            for question in questions
        ]
        write_jsonl(folder / f"{split}.jsonl", rows)
    return folder


@pytest.fixture
def config(vision_model, pets, tmp_path):
    settings = {"model": vision_model(), "data": str(pets), "adapter_path": str(tmp_path / "run")}
    return settings | {"iters": 6, "batch_size": 2, "train_on": "assistant", "num_layers": 2}


def test_the_tower_runs_once_for_an_image_and_leaves_memory(config, train, tower_runs, tmp_path):
    steps = of_kind(train(sample_prompts=1, sample_max_tokens=2, num_layers=-1), "step")
    assert len(tower_runs) == len(set(tower_runs)) == 3
    assert len({step.active_bytes for step in steps}) == 1
    trainer = mlxtune.Trainer(config | {"adapter_path": str(tmp_path / "second")}, quiet=True)
    trainer.fit()
    assert len(tower_runs) == 3 and set(trainer.model) == {"language_model"}


@pytest.mark.parametrize("without", [{"cache_frozen": False}, {}])
def test_features_that_cannot_be_stored_give_the_same_run(train, tower_runs, tmp_path, without):
    settings = {"num_layers": -1, "iters": 3, "val_batches": 0, "tile_tokens": 11}
    room = 12_000  # For the features of one image and a half.
    with mock.patch.object(HiddenStateStore, "_allowed", lambda *_: room):
        train(adapter_path=str(tmp_path / "unstored"), grad_checkpoint=True, **settings | without)
    assert 3 < len(tower_runs) <= 3 + 3 * 2  # At most once in a step, and not for each tile.
    train(grad_checkpoint=True, **settings)
    first, second = weights(tmp_path / "unstored"), weights(tmp_path / "run")
    if (
        without
    ):  # Its rows stay together, so that a step loads the tower once. That rounds otherwise.
        assert error(first, second) < 1e-4
    else:
        assert all(mx.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("settings", [{"cache_frozen": True}, {"train_projector": True}])
def test_a_run_resumes_bit_for_bit_from_its_folder_alone(train, tmp_path, settings):
    settings = settings | {"save_every": 2, "lora_parameters": {"keys": ["q_proj"], "dropout": 0.1}}
    train(adapter_path=str(tmp_path / "whole"), **settings)
    with pytest.raises(PowerCutError):
        train([fail_at(3)], **settings)
    shutil.rmtree(tmp_path / "cache")
    mlxtune.train({"adapter_path": str(tmp_path / "run"), "resume": True}, quiet=True)
    whole, resumed = weights(tmp_path / "whole"), weights(tmp_path / "run")
    assert whole.keys() == resumed.keys()
    assert all(mx.array_equal(whole[name], resumed[name]) for name in whole)


def test_an_image_that_changes_during_a_run_ends_it_with_its_name(train, pets, tmp_path):
    def edit(event):
        if event.event == "step":
            picture(9).save(data / "x.png")

    data = shutil.copytree(pets, tmp_path / "data")
    with pytest.raises(mlxtune.InputError, match=r"x\.png was changed or removed"):
        train([edit], data=str(data), cache_frozen=False, batch_size=1, val_batches=0)


def test_the_plan_covers_the_tower_without_running_it(config, tower_runs):
    measured, estimated = (preview(load_config(config), estimate) for estimate in (False, True))
    assert "KB of features for 3 images" in measured.as_text()
    assert not tower_runs
    assert measured.phases[0].bytes == estimated.phases[0].bytes
    tower = mlxtune.Trainer(config, quiet=True).model.tower
    large = tower.image_registry.add(picture(0, (64, 64)), Path())
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    list(tower.run([large]))
    assert 1 <= tower.peak_bytes(large) / (mx.get_peak_memory() - before) < 2
    assert mx.get_active_memory() < before + 100  # The key of the random stream is new.


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ({"fine_tune_type": "full"}, "a full fine-tune of some blocks"),
        ({"lora_parameters": {"keys": ["language_model.model.embed_tokens"]}}, "a tuned embedding"),
    ],
)
def test_an_adapter_that_mlx_vlm_cannot_load_is_announced(config, caplog, settings, part):
    mlxtune.train(config | settings | {"iters": 1, "val_batches": 0}, quiet=True)
    assert f"mlx-vlm cannot load {part} as an adapter" in caplog.text


def test_rewards_train_on_prompts_with_images(config):
    def length(prompts, completions, **_):
        return [float(sum(map(ord, str(completion)))) for completion in completions]

    settings = {"objective": "grpo", "iters": 1, "num_generations": 2, "max_completion_length": 3}
    config = {key: value for key, value in config.items() if key != "train_on"} | settings
    mlxtune.train(config | {"val_batches": 0}, rewards=[length], quiet=True)
    assert metrics(config["adapter_path"], "step")[0]["grad_norm"] > 0


def test_a_game_keeps_the_image_of_its_prompt_through_all_turns(config):
    class Game:
        def reset(self):
            return " Look."

        def step(self, reply):
            return "Again.", float(sum(map(ord, reply))), False

    settings = {"objective": "grpo", "iters": 1, "num_generations": 2, "max_completion_length": 3}
    config = {key: value for key, value in config.items() if key != "train_on"} | settings
    events = []
    with mock.patch.object(TurnLoop, "hear", autospec=True, side_effect=TurnLoop.hear) as hear:
        config |= {"val_batches": 0, "max_turns": 3}
        mlxtune.train(config, [events.append], environment_factory=Game, quiet=True)
    [step] = of_kind(events, "step")
    assert all(len(images_in(call.args[1].tokens)) == 1 for call in hear.call_args_list)
    assert step.metrics["turns"] == 3
    assert step.metrics["sampler_kl"] < 1e-6
    assert step.grad_norm > 0


@pytest.fixture(scope="module")
def taught(vision_model, pets, tmp_path_factory):
    """A run, and what mlx-vlm answers with its adapter about each picture."""
    folder = tmp_path_factory.mktemp("taught") / "run"
    config = {"model": vision_model(), "data": str(pets), "adapter_path": str(folder)}
    config |= {"iters": 2, "train_on": "assistant", "learning_rate": 1e-4, "train_projector": True}
    config |= {"sample_prompts": 3, "sample_max_tokens": 6}
    mlxtune.train(config | {"image_processor_kwargs": {"max_pixels": 1024}}, quiet=True)
    oracle = Oracle(config["model"], folder)
    oracle.processor.image_processor.max_pixels = 1024
    answers = [answer_of(oracle, number) for number in range(3)]
    assert len(set(answers)) == 3
    return folder, answers


def answer_of(oracle, number):
    tokens = oracle.greedy(chat([pet(number), "Who?"]), 6)
    return oracle.processor.tokenizer.decode(tokens).partition("</s>")[0]


@pytest.mark.slow
def test_samples_eval_and_chat_answer_as_mlx_vlm_does(taught, pets, cli):
    run, answers = taught
    samples = {(s["prompt"], s["expected"], s["answer"]) for s in metrics(run, "sample")[-3:]}
    assert samples == {("<image> Who?", *pair) for pair in zip(ANSWERS, answers, strict=True)}
    found = json.loads(cli("eval", run, "--json", "--max-tokens", 6)[1])["answers"]
    assert {("<image> Who?", row["expected"], row["answers"][1]) for row in found} == samples
    asking = "chat", run, "--prompt", "Who?", "--max-tokens", 6, "--image"
    assert cli(*asking, pets / "y.png")[:2] == (0, printable(answers[1]) + "\n")
    code, _, said = cli(*asking, "gone.png")
    assert code == 2
    assert "--image: the image gone.png is missing" in said


def test_the_export_sees_images_as_in_training_and_other_formats_are_refused(taught, cli, tmp_path):
    run, answers = taught
    code, _, said = cli("export", run, "--format", "merged", "--output", tmp_path / "merged")
    assert code == 0
    assert "keeps 100% of the adapter's improvement" in said
    merged = Oracle(tmp_path / "merged")
    assert merged.processor.image_processor.max_pixels == 1024
    assert answer_of(merged, 1) == answers[1]
    code, _, said = cli("export", run, "--format", "peft", "--output", tmp_path / "peft")
    assert code == 2
    assert "--format merged" in said


@pytest.mark.parametrize(
    ("family", "options", "flags", "tolerance"),
    [
        ("gemma3", {}, [], 1e-4),
        ("qwen3_5", {}, [], 1e-4),
        ("smolvlm", {"bits": 4, "dtype": mx.bfloat16}, ["--q-bits", 8, "--q-group-size", 32], 0.1),
    ],
)
def test_a_merged_model_has_the_adapters_logits(
    train, vision_model, cli, tmp_path, family, options, flags, tolerance
):
    model, row = vision_model(family, **options), chat([picture(0), "Who?"], "cat")
    train(model=model, iters=2, learning_rate=0.01, train_projector=True, val_batches=0)
    flags = "--format", "merged", "--output", tmp_path / "merged", *flags
    assert cli("export", tmp_path / "run", *flags)[0] == 0
    base = np.array(Oracle(model).logprobs(row))
    adapted = np.array(Oracle(model, tmp_path / "run").logprobs(row))
    merged = np.array(Oracle(tmp_path / "merged").logprobs(row))
    assert np.abs(merged - adapted).max() < tolerance < np.abs(base - adapted).max() / 5


def test_init_trains_on_the_answers_of_rows_with_images(config, cli, tmp_path):
    picture(0).save(tmp_path / "cat.png")
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat(["cat.png", "Who?"], "cat")}] * 9)
    flags = "--model", config["model"], "--data", data, "--output", tmp_path / "run.yaml"
    assert cli("init", *flags)[0] == 0
    assert load_config(tmp_path / "run.yaml").trained_turns == "assistant"
