"""Ollama runs several families with code of its own, which reads a GGUF file in its own way."""

import mlx.core as mx
import numpy as np
import pytest
import transformers

from tests.export import servers, vocabularies
from tests.export.logits import by_mlx_lm
from tests.export.test_gguf import GEMMA3, GEMMA4_WITH_EXPERTS, LINEAR, LLAMA3, QWEN3_5, stir

PROMPT = "Is it 12 o'clock, or is it later than that in the day?"
# Ollama 0.24 and mlx-lm differ once a prompt is longer than the window.
WINDOW = {"sliding_window": 512}
SIX_LAYERS = {"sliding_window_pattern": 6, "num_hidden_layers": 6}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "vocab_size_per_layer_input": vocabularies.SIZE,
    "global_head_dim": 16,
}
MODELS = {
    "llama": ("llama", "llama3", {"rope_scaling": LLAMA3}),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen3": ("qwen3", "qwen2", {}),
    "qwen3_moe": ("qwen3_moe", "qwen2", {}),
    "qwen3_5": ("qwen3_5", "qwen3_5", QWEN3_5 | {"num_hidden_layers": 3}),
    "gemma3": ("gemma3_text", "gemma", GEMMA3 | WINDOW | SIX_LAYERS | LINEAR),
    "gemma4": ("gemma4_text", "gemma", GEMMA4),
    # With all experts in use, rounding cannot swap two that nearly tie.
    "gemma4, experts": (
        "gemma4_text",
        "gemma",
        GEMMA4 | GEMMA4_WITH_EXPERTS | {"top_k_experts": 4},
    ),
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as started:
        yield started


@pytest.mark.parametrize("case", MODELS)
def test_ollama_gives_the_same_probabilities(exported, config, ollama, tmp_path, case):
    family, kind, changes = MODELS[case]
    model = stir(vocabularies.save(tmp_path / "model", kind, family, **changes))
    code, said, output = exported("gguf", model=model)
    assert code == 0, said
    ollama.command("create", "tuned", "-f", output.with_name("Modelfile"))
    request = {"model": "tuned", "prompt": PROMPT, "raw": True, "stream": False, "keep_alive": 0}
    request |= {"logprobs": True, "top_logprobs": 20, "options": {"num_predict": 4}}
    reply = ollama.client.post("/api/generate", json=request)
    assert reply.is_success, reply.text
    found = [each["logprob"] for each in reply.json()["logprobs"][0]["top_logprobs"]]

    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(PROMPT)
    assert reply.json()["prompt_eval_count"] == len(tokens)
    logits = by_mlx_lm(model, config["adapter_path"], tokens)[-1]
    likeliest = np.sort(logits)[::-1][:20] - float(mx.logsumexp(mx.array(logits)))
    tolerance = 1e-2 if "gemma" in family else 2e-3  # Its cache and its GELU are in float16.
    assert found == pytest.approx(likeliest, abs=tolerance)
