"""Sampling from the models that mlx-lm cannot decode in a batch, or cannot pad."""

import json

import pytest

import mlxtune
from tests import tiny, zoo
from tests.sampling import answers, greedy

PROMPTS = [list(range(10, 45)), [5, 6, 7, 8, 9], [9]]


@pytest.mark.parametrize("family", ["gpt_bigcode", "llama4"])
def test_each_of_several_prompts_gets_its_own_answer(config, tmp_path, family):
    model = zoo.model(family)
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(zoo.config(family)))
    model.save_weights(str(folder / "model.safetensors"))
    tiny.save_tokenizer(folder)
    settings = config | {"model": str(folder), "data": None, "tile_tokens": 16}

    samples = mlxtune.Trainer(settings, quiet=True).generate(PROMPTS, max_tokens=5, temperature=0)

    expected = [greedy(model, prompt, max_tokens=5) for prompt in PROMPTS]
    assert [sample.tokens.tolist() for sample in samples] == expected


@pytest.mark.parametrize("family", ["jamba", "rwkv7", "gemma3_text", "gear"])
def test_prompts_of_other_lengths_in_the_batch_change_no_answer(family):
    model = zoo.model(family)
    model.eval()
    start = [*range(30, 45), 7]
    prompts = [
        start,
        [*start[:-1], 8],
        [*start, 9],
        [*start, 10],
        [*start, 9, 9],
        *([*start, *range(20 + n, 20 + 4 * n)] for n in (2, 4)),
    ]
    for batch in (prompts, prompts[:4]):
        for prompt, answer in zip(batch, answers(model, batch), strict=True):
            assert prompt + answer == greedy(model, prompt, max_tokens=3)
