"""A model in transformers' own layout, whose tensors mlx-vlm renames and changes as it loads."""

import json

import numpy as np
import torch
import transformers

import mlxtune
from tests.vision import tiny
from tests.vision.oracle import Oracle

ROW = tiny.chat([tiny.picture(0), "Who?"], "A cat.")


def saved(folder, family):
    settings = tiny.config(family)
    for part in (settings, settings["text_config"], settings["vision_config"]):
        part.pop("model_type", None)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # Some start as zeros.
    model.save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_text())
    stored["text_config"] |= tiny.config(family)["text_config"]  # With the older names too.
    (folder / "config.json").write_text(json.dumps(stored))
    tiny.save_processor(folder, family)
    return str(folder)


def test_transformers_loads_the_merged_model_and_has_our_logits(cli, tmp_path):
    config = {"model": saved(tmp_path / "base", "qwen3_5"), "adapter_path": str(tmp_path / "run")}
    config |= {"vision": True, "train_on": "assistant", "offload": "all", "learning_rate": 0.01}
    trainer = mlxtune.Trainer(config | {"train_projector": True}, quiet=True)
    [before] = map(np.array, trainer.logprobs([{"messages": ROW}]))
    trainer.step([{"messages": ROW}])
    [ours] = map(np.array, trainer.logprobs([{"messages": ROW}]))
    assert cli("export", trainer.save(), "--format", "merged", "--output", tmp_path / "out")[0] == 0

    inputs = {k: torch.tensor(np.array(v)) for k, v in Oracle(config["model"]).inputs(ROW).items()}
    ids = inputs["input_ids"] = inputs["input_ids"].long()
    inputs["mm_token_type_ids"] = (ids == tiny.IMAGE).long()
    merged = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    logits = merged(**inputs).logits[0, :-1].detach()
    theirs = -torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none").numpy()
    np.testing.assert_allclose(ours[ours != 0], theirs[ours[1:] != 0], atol=1e-3)
    assert np.abs(ours - before).max() > 0.1
