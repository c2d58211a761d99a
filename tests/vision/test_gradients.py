"""Steps, scores and samples against mlx-vlm, which also has to load each adapter."""

from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxtune
from mlxtune.session.updates import Updater
from tests.vision.oracle import Oracle, assert_close
from tests.vision.tiny import FAMILIES, chat, picture

A, B, C = picture(0), picture(1), picture(2, (24, 56))
ROWS = [
    chat([A, "What is this? Please look closely."], "A cat."),
    chat([A, "What is this? And its colour?"], "A grey cat, I think."),
    chat([B, "What is this? Please look closely."], "A dog."),
    chat(["Compare ", C, " with ", A, "."], "Alike."),
    chat("No picture here.", "None."),
]
IN_TILES = {"tile_tokens": 11, "grad_checkpoint": True}


def second_step(config, rows):
    """Its loss and gradients. The first moves the adapters from zero, and is saved in run-1."""
    settings = {"learning_rate": 0.05, "iters": 2, "batch_size": len(rows), "val_batches": 0}
    settings["lora_parameters"] = {"rank": 2, "scale": 2}
    losses, grads, accumulate = [], [], Updater.accumulate

    def keep(updater, given, *rest):
        grads.append(dict(given))
        accumulate(updater, given, *rest)

    def note(event):
        if event.event == "step":
            losses.append(event.loss)
            trainer.save(f"{config['adapter_path']}-{event.iter}")

    trainer = mlxtune.Trainer(settings | config, train_data=rows, callbacks=[note], quiet=True)
    with mock.patch.object(Updater, "accumulate", keep):
        trainer.fit()
    return losses[1], grads[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, IN_TILES | {"train_projector": True}) for family in FAMILIES),
        *((family, {"cache_frozen": True, "num_layers": 3}) for family in FAMILIES),
        ("smolvlm", {"image_processor_kwargs": {"do_image_splitting": True}, "offload": "all"}),
        ("qwen3_vl", IN_TILES | {"offload": "all", "fine_tune_type": "dora", "num_layers": 2}),
        ("qwen2_vl", IN_TILES),  # This one is checked as it loads.
    ],
)
def test_a_step_has_the_gradient_of_plain_autodiff(vision_model, tmp_path, family, settings):
    config = {"model": vision_model(family), "adapter_path": str(tmp_path / "run")} | settings
    rows = [{"messages": messages} for messages in ROWS]
    loss, grads = second_step(config | {"train_on": "assistant"}, rows)
    oracle = Oracle(config["model"], tmp_path / "run-1")
    vars(oracle.processor.image_processor).update(settings.get("image_processor_kwargs", {}))
    is_whole = family == "gemma3" and "train_projector" in settings
    expected_loss, expected = oracle.loss_and_gradients(
        lambda: -mx.concatenate([oracle.logprobs(messages) for messages in ROWS]).mean(),
        also="multi_modal_projector" if is_whole else None,
    )
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_close(grads, expected)
    assert any("language_model" not in name for name in grads) == ("train_projector" in settings)


def test_dpo_has_the_gradient_of_plain_autodiff(vision_model, tmp_path):
    config = {"model": vision_model("gemma3"), "adapter_path": str(tmp_path / "run")}
    config |= {"objective": "dpo", "beta": 0.5, "num_layers": 2, "cache_frozen": True} | IN_TILES
    rows = [{"prompt": "Who?", "image": x, "chosen": "A cat.", "rejected": "No."} for x in (A, B)]
    loss, grads = second_step(config, rows)
    base, oracle = Oracle(config["model"]), Oracle(config["model"], tmp_path / "run-1")

    def gain(image, answer):
        """To the row's end, as in TRL."""
        messages = chat([image, "Who?"], answer)
        return oracle.logprobs(messages, True).sum() - base.logprobs(messages, True).sum()

    def dpo():
        margins = mx.stack([gain(x, "A cat.") - gain(x, "No.") for x in (A, B)])
        return -nn.log_sigmoid(0.5 * margins).mean()

    expected_loss, expected = oracle.loss_and_gradients(dpo)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert_close(grads, expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_mlx_vlm_loads_the_adapter_and_has_our_logits(vision_model, tmp_path, family):
    config = {"model": vision_model(family), "adapter_path": str(tmp_path / "run"), "vision": True}
    config |= {"train_on": "assistant", "learning_rate": 0.02, "num_layers": 2, "tile_tokens": 11}
    trainer = mlxtune.Trainer(config, quiet=True)
    trainer.step([{"messages": ROWS[0]}])
    base, oracle = Oracle(config["model"]), Oracle(config["model"], trainer.save())
    [found] = trainer.logprobs([{"messages": ROWS[3]}])
    found = np.array(found)[np.array(found) != 0]
    np.testing.assert_allclose(found, oracle.logprobs(ROWS[3]), rtol=1e-4)
    assert np.abs(found - np.array(base.logprobs(ROWS[3]))).max() > 0.1

    prompts = [ROWS[n][:1] for n in (3, 0, 4, 0)]
    samples = trainer.generate(prompts, max_tokens=4, temperature=0)
    for prompt, sample in zip(prompts, samples, strict=True):
        answer = sample.tokens[sample.weights != 0].tolist()
        assert answer == oracle.greedy(prompt, len(answer))


def test_a_family_that_reads_images_otherwise_is_refused_with_a_reason(vision_model, tmp_path):
    config = {"model": vision_model("paligemma"), "adapter_path": str(tmp_path / "run")}
    with pytest.raises(mlxtune.InputError, match=r"paligemma .* cannot be trained on images, bec"):
        mlxtune.Trainer(config, quiet=True)
