"""The same few tokens, through each of the programs that load an export."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import torch
import transformers

from tests import tiny

TOKENS = [1, *range(70, 100)]


def by_mlx_lm(folder, adapter_path=None, tokens=TOKENS):
    model = mlx_lm.load(str(folder), adapter_path=adapter_path)[0]
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([tokens]))[0])


def by_transformers(folder, adapter_path=None):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not found["missing_keys"]
    if adapter_path:
        model = peft.PeftModel.from_pretrained(model, adapter_path)
    return model.eval()(torch.tensor([TOKENS])).logits[0].detach().numpy()


def assert_tuned(found, model, adapter_path, tolerance=1e-3, tokens=TOKENS):
    """Check that the logits are the adapter's, to within a share of what the adapter changes."""
    base, tuned = by_mlx_lm(model, None, tokens), by_mlx_lm(model, adapter_path, tokens)
    base, tuned = base[-len(found) :], tuned[-len(found) :]
    assert np.abs(found - tuned).max() < tolerance * np.abs(base - tuned).max()


def saved_by_transformers(folder, family, **changes):
    """Save a tiny model in the Hub's layout, which mlx-lm rearranges as it loads."""
    settings = tiny.config(family, **changes) | {"eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if family == "gpt2":  # Its files on the Hub have no prefix before the names.
        model = model.transformer
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    tiny.save_tokenizer(folder)
    return str(folder)
