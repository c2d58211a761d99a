"""The twin's clock against speeds that others have published. docs/twin.md names the sources."""

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache

import twin
from benchmarks.metal import dry_runs
from benchmarks.support import targets
from benchmarks.support.datasets import wikisql_rows
from benchmarks.support.processes import in_own_process
from twin import models

PROMPT_TOKENS = 2048
DECODED_TOKENS = 64


def generation(scratch, mac):
    """Return the tokens a second of the prefill, and of decoding after it."""
    dry_runs.choose_mac(mac)
    model, _ = mlx_lm.load(dry_runs.save_model(scratch, "Qwen3-4B"))
    for _ in range(2):  # The first pass compiles.
        cache = make_prompt_cache(model)
        started = twin.clock()
        model(mx.ones((1, PROMPT_TOKENS), mx.int32), cache=cache)
        mx.eval([layer.state for layer in cache])
        prefilled = twin.clock()
        token = mx.ones((1, 1), mx.int32)
        for _ in range(DECODED_TOKENS):
            token = model(token, cache=cache).argmax(axis=-1)  # Built while the last one runs.
            mx.synchronize()
            mx.async_eval(token)
        mx.synchronize()
    return PROMPT_TOKENS / (prefilled - started), DECODED_TOKENS / (twin.clock() - prefilled)


def training(scratch, mac, model_config, records, batch_size):
    """Return the iterations a second of mlx-lm's trainer with adapters on q and v, and its peak."""
    dry_runs.choose_mac(mac)
    folder = models.save(scratch / "model", model_config)
    settings = {"batch_size": batch_size, "iters": 100, "max_seq_length": 1025}
    keys = ["self_attn.q_proj", "self_attn.v_proj"]
    warm = dry_runs.run_mlx_lm(scratch, folder, records, settings, keys)[50:]
    seconds = sum(iteration.seconds for iteration in warm)
    return len(warm) / seconds, max(iteration.peak_bytes for iteration in warm)


def main(_scratch):
    for mac, published_prefill, published_decode in (("M4 Max", 1622, 135), ("M3 Pro", 615, 45)):
        prefill, decode = in_own_process(generation, mac)
        name = f"{mac}, Qwen3-4B"
        targets.figure(f"{name}: prefill tokens/s (published {published_prefill})", prefill)
        targets.figure(f"{name}: decode tokens/s (published {published_decode})", decode)

    # The tiny tokenizer has a token for each byte, and Llama's about one for every three.
    texts = [row["text"] for row in wikisql_rows("train")[:200]]
    records = [{"text": text[: len(text) // 3]} for text in texts]
    speed, _ = in_own_process(training, "M4 Max", models.CONFIGS[dry_runs.LLAMA], records, 2)
    targets.figure("M4 Max, Llama 3 8B on WikiSQL: iterations/s (published 2.63)", speed)

    dense = models.CONFIGS["Qwen3-0.6B"] | {"quantization": None}
    speed, peak_bytes = in_own_process(training, "M4 Pro", dense, dry_runs.rows_of(4, 1024), 1)
    targets.figure("M4 Pro, Qwen3-0.6B in bfloat16: iterations/s (published 2.2)", speed)
    targets.figure("M4 Pro, Qwen3-0.6B in bfloat16: GB (published 2.6)", peak_bytes / 1e9)
