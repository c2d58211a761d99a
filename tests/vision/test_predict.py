"""Rows with images in `mlxtune predict`, and a conversation about an image."""

import io
import json
import sys

import pytest

import mlxtune
from mlxtune.generation.cache_layout import CacheLayout
from mlxtune.session.session import Session
from tests.tiny import write_jsonl
from tests.vision.oracle import Oracle
from tests.vision.tiny import FAMILIES, chat, picture

pytestmark = pytest.mark.slow


def tuned_on_text(model, folder, **changes):
    settings = {"model": model, "adapter_path": str(folder), "iters": 1, "val_batches": 0}
    rows = [{"prompt": "a", "completion": "b"}]
    mlxtune.train(settings | {"learning_rate": 1e-12} | changes, train_data=rows, quiet=True)
    return folder


def test_images_beside_the_file_are_seen_and_a_missing_one_gets_a_note(vision_model, cli, tmp_path):
    oracle = Oracle(vision_model())
    expected = []
    for seed in range(2):
        picture(seed).save(tmp_path / f"{seed}.png")
        tokens = oracle.greedy(chat([picture(seed), "Who?"]), 6)
        expected.append(oracle.processor.tokenizer.decode(tokens, skip_special_tokens=True))
    assert expected[0] != expected[1]
    rows = [{"image": f"{name}.png", "prompt": "Who?"} for name in (0, 1, "gone")]
    data, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    template = tmp_path / "template.jinja"  # The tokenizer's own is for text alone.
    template.write_text(oracle.processor.chat_template)
    run = tuned_on_text(vision_model(), tmp_path / "run", chat_template=str(template))
    assert cli("predict", run, "--data", data, "--output", output, "--max-tokens", 6)[0] == 0
    found = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [row["prediction"] for row in found] == [*expected, None]
    assert "gone.png is missing" in found[2]["prediction_note"]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_chats_cache_changes_no_answer(vision_model, cli, tmp_path, monkeypatch, family):
    pairs = []
    sample = Session.sample

    def compared(session, prompts, sampling, *rest):
        kept = sample(session, prompts, sampling, *rest)
        pairs.append((kept[0].text, sample(session, prompts, sampling)[0].text))
        return kept

    monkeypatch.setattr(Session, "sample", compared)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Who?\nWhere?\nWhy?\n"))
    picture(0).save(tmp_path / "a.png")
    run = tuned_on_text(vision_model(family), tmp_path / "run", vision=True)
    code, _, said = cli("chat", run, "--image", tmp_path / "a.png", "--max-tokens", 5)
    assert (code, len(pairs)) == (0, 3), said
    assert all(kept == read_again for kept, read_again in pairs)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_group_shares_the_keys_of_its_image(vision_model, tmp_path, monkeypatch, family):
    def sampled():
        return trainer.generate(prompts, max_tokens=4, seed=0)

    settings = {"model": vision_model(family), "adapter_path": str(tmp_path), "vision": True}
    trainer = mlxtune.Trainer(settings | {"tile_tokens": 16}, quiet=True)
    question = "Who is it that can be seen in this picture?"
    prompts = [chat([picture(seed), question + "?" * seed]) for seed in (0, 0, 1, 1)]
    assert trainer.session.guard.cache_layout.pools_pay(2, len(question), 4)
    shared = sampled()
    monkeypatch.setattr(CacheLayout, "pools_pay", lambda *_, **__: False)
    for found, expected in zip(shared, sampled(), strict=True):
        assert found.tokens.tolist() == expected.tokens.tolist()
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
