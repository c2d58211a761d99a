"""The same few tokens, through each of the programs that load an export."""

import json
import subprocess

import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import torch
import transformers

from tests import tiny
from tests.programs import program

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


def by_llama_cpp(base, *flags):
    """The tokens of a prompt, and the logits that follow it."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-ngl", "0"]
    saving = ["--save-logits", "--logits-output-dir", base.parent]
    prompt = ["-p", "abc defg bad cafe"]
    command = [program("llama-debug"), "-m", base, *prompt, *exact, *saving, *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    stem = base.parent / f"llamacpp-{base.stem}"
    tokens = np.fromfile(f"{stem}-tokens.bin", np.int32).tolist()
    return tokens, np.fromfile(f"{stem}.bin", np.float32)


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
