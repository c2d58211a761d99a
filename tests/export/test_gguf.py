"""`export --format gguf`, loaded by llama.cpp itself."""

import re
import shutil
import tracemalloc
from pathlib import Path

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import mlxtune
from mlxtune.exporting import gguf_model
from tests import tiny
from tests.export.logits import assert_tuned, by_llama_cpp, by_mlx_lm, saved_by_transformers
from tests.oracle import peak
from tests.runs import weights

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# mlx-lm rounds the root of Gemma 3's width to bfloat16, which leaves that of 64 as it is.
GEMMA3 = {"hidden_size": 64, "query_pre_attn_scalar": 8}
QWEN3_5 = {
    "head_dim": 32,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1000.0, "partial_rotary_factor": 0.5, "type": "default"},
}
GEMMA4_WITH_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": None,
}
MODELS = {
    "llama": ("llama", {}),
    "llama, tied, llama3": ("llama", {"tie_word_embeddings": True, "rope_scaling": LLAMA3}),
    "llama, linear, wide heads": ("llama", LINEAR | {"head_dim": 16}),
    "llama, yarn, biases": (
        "llama",
        {"rope_scaling": YARN, "attention_bias": True, "mlp_bias": True},
    ),
    "llama, traditional": ("llama", {"rope_traditional": True}),
    "mistral": ("llama", {"model_type": "mistral", "sliding_window": 4}),
    "qwen2, tied": ("qwen2", {}),
    "qwen2, yarn": ("qwen2", {"rope_scaling": YARN, "tie_word_embeddings": False}),
    "qwen3, wide heads": ("qwen3", {"head_dim": 16}),
    "qwen3, tied, yarn": ("qwen3", {"rope_scaling": YARN, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe, tied, yarn": ("qwen3_moe", {"rope_scaling": YARN, "tie_word_embeddings": True}),
    "qwen3_5": ("qwen3_5", QWEN3_5),
    "qwen3_5, tied, yarn": (
        "qwen3_5",
        QWEN3_5 | {"rope_parameters": YARN | {"rope_theta": 1000.0}, "tie_word_embeddings": True},
    ),
    "gemma3_text, its own scale": ("gemma3_text", GEMMA3 | {"query_pre_attn_scalar": 20}),
    "gemma3, linear": (
        "gemma3",
        {
            "text_config": tiny.config(
                "gemma3_text", **GEMMA3, **LINEAR, sliding_window_pattern=6, num_hidden_layers=6
            )
        },
    ),
    "gemma4_text, tied": ("gemma4_text", {"global_head_dim": 16, "tie_word_embeddings": True}),
    "gemma4": ("gemma4", {}),
    "gemma4_text, experts": ("gemma4_text", GEMMA4_WITH_EXPERTS | {"global_head_dim": 16}),
}


def save_stirred(folder, family="llama", **changes):
    return stir(tiny.save(folder, family, **changes))


def stir(model):
    """Change a saved model so that no norm or scale is 1, and a misplaced one shows."""
    arrays = weights(model, "model.safetensors")
    for name, array in arrays.items():
        if array.ndim == 1:
            arrays[name] = array + 0.2 * mx.random.normal(array.shape, array.dtype)
    mx.eval(arrays)
    mx.save_safetensors(f"{model}/model.safetensors", arrays)
    return model


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def types_of(file):
    """The types of the file's matrices."""
    return {each.tensor_type.name for each in tensors_of(file).values() if len(each.shape) > 1}


def matrices_by_gguf(file):
    """The matrices of a GGUF file, as the `gguf` package unpacks them."""
    return {
        name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for name, tensor in tensors_of(file).items()
        if len(tensor.shape) > 1
    }


def matrices_by_mlx(folder):
    """The matrices of a quantized Qwen3, as MLX unpacks them, by their names in GGUF."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3)
    matrices = {}
    for path, layer in mlx_lm.load(str(folder))[0].named_modules():
        if "scales" in layer:
            grid = layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)
            unpacked = mx.dequantize(layer.weight, *grid, layer.group_size, layer.bits)
            matrices[f"{names.get_name(path)}.weight"] = np.array(unpacked)
    return matrices


def assert_llama_cpp_agrees(output, model, run, tolerance=1e-3):
    tokens, logits = by_llama_cpp(output)
    assert_tuned(logits[None], model, run, tolerance, tokens)


@pytest.mark.parametrize("case", MODELS)
def test_llama_cpp_gives_the_same_logits(exported, config, tmp_path, case):
    family, changes = MODELS[case]
    model = save_stirred(tmp_path / "model", family, **changes)
    code, said, output = exported("gguf", model=model)
    assert code == 0, said
    tolerance = 5e-3 if "gemma" in family else 1e-3  # llama.cpp looks GELU up in float16.
    assert_llama_cpp_agrees(output, model, config["adapter_path"], tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        {"fine_tune_type": "full", "num_layers": 2},
        {"fine_tune_type": "dora", "lora_parameters": {"keys": ["model.embed_tokens", "q_proj"]}},
    ],
    ids=["full", "dora"],
)
def test_other_kinds_of_tuning(exported, config, tmp_path, settings):
    model = save_stirred(tmp_path / "model", tie_word_embeddings=True)
    code, said, output = exported("gguf", model=model, **settings)
    assert code == 0, said
    assert_llama_cpp_agrees(output, model, config["adapter_path"])


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_moe", {}), ("gemma3_text", GEMMA3 | {"tie_word_embeddings": True})],
    ids=["qwen3_moe", "gemma3_text"],
)
def test_a_base_in_the_layout_of_transformers(exported, config, tmp_path, family, changes):
    model = saved_by_transformers(tmp_path / "model", family, **changes)
    code, said, output = exported("gguf", model=model)
    assert code == 0, said
    assert_llama_cpp_agrees(output, model, config["adapter_path"], 5e-3)


def test_an_adapter_loads_on_the_exported_base(exported, config, tmp_path):
    model = save_stirred(tmp_path / "model", "gemma4_text", **GEMMA4_WITH_EXPERTS)
    base = exported("gguf", model=model, learning_rate=1e-12)[2]
    shutil.rmtree(config["adapter_path"])
    code, said, adapter = exported("gguf-adapter", model=model)
    assert code == 0, said
    tokens, logits = by_llama_cpp(base, "--lora", adapter)
    assert_tuned(logits[None], model, config["adapter_path"], 5e-3, tokens)


@pytest.mark.parametrize(("bits", "kind"), [(2, "Q4_1"), (3, "Q4_1"), (4, "Q4_1"), (5, "Q5_1")])
def test_quantized_weights_are_not_rounded_again(exported, config, tmp_path, bits, kind):
    dense = tiny.save(tmp_path / "dense", "qwen3", dtype=mx.bfloat16, **WIDE)
    model = tmp_path / "model"
    mlx_lm.convert(dense, str(model), quantize=True, q_bits=bits, q_group_size=64)
    code, said, output = exported("gguf", model=str(model), num_layers=1, learning_rate=1e-4)
    assert code == 0, said
    assert types_of(output) == {kind}
    assert "float16" not in said

    merged = tmp_path / "merged"
    mlxtune.export(config["adapter_path"], format="merged", output=merged, quantize=True)
    found, before, after = matrices_by_gguf(output), matrices_by_mlx(model), matrices_by_mlx(merged)
    assert found.keys() == before.keys()
    for name, matrix in found.items():
        assert np.array_equal(matrix, after[name]), name
        assert np.array_equal(matrix, before[name]) != name.startswith("blk.2."), name


def test_a_run_with_q_bits_has_the_weights_that_it_trained_on(exported, tmp_path):
    dense = tiny.save(tmp_path / "dense", "qwen3", dtype=mx.bfloat16, **WIDE)
    output = exported("gguf", model=dense, q_bits=4, num_layers=1)[2]
    mlx_lm.convert(dense, str(tmp_path / "model"), quantize=True)
    found = matrices_by_gguf(output)
    for name, matrix in matrices_by_mlx(tmp_path / "model").items():
        assert np.array_equal(matrix, found[name]) != name.startswith("blk.2."), name


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("qwen3_moe", {}),
        ("qwen3_5", QWEN3_5),
        ("qwen3_5", QWEN3_5 | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}),
        ("gemma4_text", {"hidden_size_per_layer_input": 32}),
    ],
    ids=["llama", "qwen3_moe", "qwen3_5 with narrow heads", "qwen3_5", "gemma4_text"],
)
def test_blocks_are_laid_out_as_floats_are(exported, config, tmp_path, family, changes):
    model = save_stirred(tmp_path / "model", family, bits=4, dtype=mx.float16, **changes)
    code, said, output = exported("gguf", model=model, learning_rate=1e-12)
    assert code == 0, said
    floats = tmp_path / "floats.gguf"
    mlxtune.export(config["adapter_path"], format="gguf", output=floats, dtype="float32")
    assert "Q4_1" in types_of(output)
    found = matrices_by_gguf(output)
    for name, matrix in matrices_by_gguf(floats).items():
        assert np.abs(found[name] - matrix).max() < 2e-3 * np.abs(matrix).max(), name
    logits, exact = by_llama_cpp(output)[1], by_llama_cpp(floats)[1]
    assert np.corrcoef(logits, exact)[0, 1] > 0.99  # llama.cpp rounds activations to 8 bits.


@pytest.mark.parametrize(
    ("base", "flags", "kind", "error"),
    [
        ({"dtype": mx.bfloat16}, [], "BF16", 2**-8),
        ({"dtype": mx.float16}, [], "F16", 2**-11),
        ({"dtype": mx.bfloat16}, ["--quantize"], "Q4_1", 2 / 15),
        ({"dtype": mx.bfloat16}, ["--q-bits", 5], "Q5_1", 2 / 31),
        ({"dtype": mx.bfloat16}, ["--q-bits", 8], "Q8_0", 1 / 250),
        ({"bits": 4}, ["--q-bits", 8], "Q8_0", 1 / 250),
        ({"bits": 4}, ["--q-bits", 16], "F16", 2**-11),
        ({"bits": 6}, [], "Q8_0", 1 / 250),
        ({"bits": 8}, [], "Q8_0", 1 / 250),
    ],
    ids=str,
)
def test_each_precision_is_within_its_step(exported, config, tmp_path, base, flags, kind, error):
    model = tiny.save(tmp_path / "model", **base)
    code, said, output = exported("gguf", *flags, model=model)
    assert code == 0, said
    assert types_of(output) == {kind}
    label = gguf.GGUFReader(output).get_field("general.file_type").contents()
    assert gguf.LlamaFileType(label).name == f"MOSTLY_{kind}"
    floats = tmp_path / "floats.gguf"
    mlxtune.export(config["adapter_path"], format="gguf", output=floats, dtype="float32")
    found = matrices_by_gguf(output)
    for name, matrix in matrices_by_gguf(floats).items():
        assert np.abs(found[name] - matrix).max() <= error * np.abs(matrix).max(), name
    assert np.corrcoef(by_llama_cpp(output)[1], by_llama_cpp(floats)[1])[0, 1] > 0.9


def test_scales_that_float16_rounds_are_reported(exported, tmp_path):
    model = tiny.save(tmp_path / "model", "qwen3", bits=4)  # Its scales are float32.
    _, said, output = exported("gguf", model=model, num_layers=1)
    bound = float(re.search(r"moves no weight by more than (\S+)\.", said)[1])
    found, before = matrices_by_gguf(output), matrices_by_mlx(model)
    moved = max(np.abs(found[name] - before[name]).max() for name in found if "blk.2" not in name)
    assert bound / 4 < moved < 1.05 * bound


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_numbers_beyond_float16_are_refused(exported, tmp_path, bits):
    model = tiny.save(tmp_path / "model", dtype=mx.bfloat16)
    arrays = weights(model, "model.safetensors")
    arrays["model.embed_tokens.weight"][-1] = 1e8
    mx.eval(arrays)
    mx.save_safetensors(f"{model}/model.safetensors", arrays)
    code, said, output = exported("gguf", "--q-bits", bits, model=model)
    assert (code, list(output.parent.iterdir())) == (2, [])
    assert "embed_tokens.weight has numbers that float16 cannot hold" in said


@pytest.mark.parametrize("flags", [[], ["--q-bits", 8], ["--q-bits", 16]], ids=str)
def test_the_loss_that_is_reported_is_that_of_the_file(exported, config, tmp_path, flags):
    model = tiny.save(tmp_path / "model", "qwen3", bits=4, **WIDE)
    _, said, output = exported("gguf", *flags, model=model, val_batches=1)
    assert {path.name for path in output.parent.iterdir()} == {"gguf", "gguf.md", "Modelfile"}

    unpacked = Path(tiny.save(tmp_path / "unpacked", "qwen3", **WIDE))
    names, found = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3), matrices_by_gguf(output)
    arrays = {
        name: mx.array(found.get(names.get_name(name, (".weight",)), np.array(array)))
        for name, array in weights(unpacked, "model.safetensors").items()
    }
    mx.save_safetensors(str(unpacked / "model.safetensors"), arrays)
    test = config | {"test": True, "adapter_path": "", "model": str(unpacked)}
    told = float(re.search(r"([\d.]+) after merging", said)[1])
    assert told == pytest.approx(mlxtune.train(test, quiet=True).test_loss, abs=1e-3)
    assert "of the adapter's improvement" in Path(f"{output}.md").read_text()


def test_without_room_to_score_it_the_file_is_still_written(exported, monkeypatch):
    def fill_the_disk(folder, *_, **__):
        folder.mkdir()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(gguf_model, "write_folder", fill_the_disk)
    code, said, output = exported("gguf", val_batches=1)
    assert (code, "could not be measured" in said) == (0, True)
    assert {path.name for path in output.parent.iterdir()} == {"gguf", "gguf.md", "Modelfile"}


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("phi3", {}, "this model is phi3"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "of the type dynamic"),
        ("qwen3", {"rope_scaling": LLAMA3}, "of the type llama3"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 8}}, "beta_fast: 8"),
        ("qwen2", {"rope_traditional": True}, "rope_traditional"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "layers without experts"),
        ("qwen3_5", {"linear_value_head_dim": 16}, "linear_value_head_dim"),
        ("gemma3_text", {"rope_scaling": YARN}, "of the type yarn"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (
            "llama",
            {"layer_types": ["sliding_attention", *["full_attention"] * 2], "sliding_window": 4},
            "sliding_attention",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_gguf_cannot_express_is_refused(exported, config, tmp_path, family, changes, words):
    model = tiny.save(tmp_path / "model", family, **changes)
    code, said, output = exported("gguf", model=model)
    assert (code, output.parent.exists()) == (2, False)
    assert words in said
    assert "Use --format merged" in said
    [merged] = mlxtune.export(config["adapter_path"], format="merged", output=tmp_path / "merged")
    assert_tuned(by_mlx_lm(merged), model, config["adapter_path"])


def test_python_gets_the_paths_and_clear_errors(exported, config, tmp_path):
    by_command = exported("gguf")[2]
    run, output = config["adapter_path"], tmp_path / "python" / "gguf"
    for arguments, words in [
        ({"format": "ggml"}, "is one of gguf, merged"),
        ({"format": "gguf", "q_bits": 6}, "is one of 4, 5, 8, 16"),
        ({"format": "gguf", "q_group_size": 64}, "Leave out --q-group-size"),
        ({"format": "gguf", "dtype": "float16", "q_bits": 4}, "only one of"),
        ({"format": "gguf", "dtype": "half"}, "is one of float32"),
        ({"format": "gguf", "base_gguf": "base.gguf"}, "is for --format gguf-adapter"),
        ({"format": "merged", "q_bits": 16}, "--dtype float16"),
        ({"format": "gguf-adapter", "q_bits": 4}, "Leave them out"),
    ]:
        with pytest.raises(mlxtune.InputError, match=words):
            mlxtune.export(run, output=output, **arguments)
    written = mlxtune.export(run, format="gguf", output=str(output))
    assert (written[0], set(written)) == (output, set(output.parent.iterdir()))
    assert output.read_bytes() == by_command.read_bytes()
    written = mlxtune.export(run, format="gguf-adapter", output=tmp_path / "lora" / "a.gguf")
    assert {path.name for path in written[0].parent.iterdir()} == {"a.gguf", "a.gguf.md"}


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4])
def test_only_a_few_tensors_are_in_memory(train, config, tmp_path, bits):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 60}
    model = tiny.save(tmp_path / "model", bits=bits, **sizes)
    train(train_data=tiny.texts(1), model=model, iters=1, batch_size=1, val_batches=0)
    output = tmp_path / "model.gguf"
    export = mlxtune.export  # Its imports are not to be counted.
    tracemalloc.start()  # It counts NumPy's arrays.
    try:
        by_mlx = peak(lambda: len(export(config["adapter_path"], format="gguf", output=output)))
        by_python = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(by_mlx, by_python) < output.stat().st_size / 2
