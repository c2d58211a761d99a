"""Distillation: against TRL's loss, and with a teacher that stays on disk."""

import gc
import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
import torch
import transformers
from trl.experimental.gkd import GKDTrainer

import mlxtune
from mlxtune.device import meter
from mlxtune.engine import Support, check
from mlxtune.engine.tile import padded
from mlxtune.model.files import ModelFiles
from mlxtune.session.session import Session
from tests import oracle, tiny
from tests.runs import of_kind
from tests.trl_oracle import SecondStep, gradients

WIDER = {"family": "qwen3", "hidden_size": 64, "head_dim": 16, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and width, and with more padding in its vocabulary."""
    folder = tmp_path_factory.mktemp("models") / "teacher"
    return tiny.save(folder, vocab_size=tiny.VOCABULARY + 32, **WIDER)


def assert_is_trls(ours, teacher, tokens, weights, beta, temperature=1, sft_weight=0):
    peer, ids, mask = ours.peer(ours.first), torch.tensor(tokens).long(), torch.tensor(weights) > 0
    model = transformers.AutoModelForCausalLM.from_pretrained(teacher, dtype=torch.float32)
    student, theirs = (m(ids[:, :-1]).logits for m in (peer.model, model))
    labels, width = ids.masked_fill(~mask, -100)[:, 1:], min(student.shape[2], theirs.shape[2])
    both = student[..., :width].double(), theirs[..., :width].detach().double()
    divergence = GKDTrainer.generalized_jsd_loss(*both, labels, beta, temperature)
    plain = torch.nn.functional.cross_entropy(student.transpose(1, 2), labels)
    loss = (1 - sft_weight) * divergence + sft_weight * plain
    assert ours.event.loss == pytest.approx(loss.item(), rel=1e-4)
    assert oracle.error(ours.grads, gradients(peer, loss)) < 1e-4


def step_of(train, config, scratch, rows, teacher, **settings):
    return SecondStep(
        train, config, scratch, rows, 1e-3, objective="distill", teacher=teacher, **settings
    )


def texts_of(config):
    """They share a start, which then runs once in both models."""
    rows = [{"text": "a start that is shared, " * 3 + row["text"]} for row in tiny.texts(3)]
    return rows, *oracle.padded(ModelFiles.find(config["model"]).tokenizer(), rows)


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ({"beta": 0}, {}),
        ({"beta": 1, "temperature": 0.7}, {"grad_checkpoint": True, "tile_tokens": 20}),
        ({"beta": 0.3, "temperature": 0.5, "sft_weight": 0.25}, {}),
        ({"beta": 0, "temperature": 0.8}, {"offload": "all"}),
    ],
    ids=str,
)
def test_the_loss_and_gradients_are_trls(train, config, tmp_path, teacher, loss, settings):
    rows, *batch = texts_of(config)
    ours = step_of(train, config, tmp_path, rows, teacher, **loss, **settings)
    assert_is_trls(ours, teacher, *batch, **loss)


def test_a_student_with_more_padding_and_plain_autodiff(
    train, config, tmp_path, model_folder, monkeypatch
):
    config["model"] = tiny.save(tmp_path / "student", vocab_size=tiny.VOCABULARY + 32)
    rows, *batch = texts_of(config)
    loss = {"beta": 0.5, "sft_weight": 0.1}
    assert_is_trls(
        step_of(train, config, tmp_path, rows, model_folder, **loss), model_folder, *batch, **loss
    )
    shutil.rmtree(tmp_path / "first")
    monkeypatch.setattr(check, "support_of", lambda *_: (Support.WHOLE, "a test says so"))
    assert_is_trls(
        step_of(train, config, tmp_path, rows, model_folder, **loss), model_folder, *batch, **loss
    )


def test_on_policy_it_is_the_reverse_kl_on_the_tokens_that_were_sampled(
    train, config, tmp_path, teacher, monkeypatch, own_cache
):
    def noting(*arguments):
        samples[:] = real(*arguments)
        return samples

    samples, real = [], Session.sample
    monkeypatch.setattr(Session, "sample", noting)
    settings = {"on_policy": True, "max_completion_length": 12, "temperature": 0.9}
    ours = step_of(train, config, tmp_path, tiny.prompts(3), teacher, **settings)
    width = max(len(sample.tokens) for sample in samples)
    batch = (padded([getattr(s, k) for s in samples], width, int) for k in ("tokens", "weights"))
    assert_is_trls(ours, teacher, *batch, beta=1, temperature=0.9)
    assert not (own_cache / "frozen").exists()


def test_the_teacher_runs_once_and_only_its_head_stays(config, tmp_path, computed, own_cache):
    def live_bytes(**changes):
        gc.collect()
        before, settings = meter.active_bytes(), config | changes | {"cache_frozen": False}
        trainer = mlxtune.Trainer(settings | {"iters": 22}, quiet=True)
        result = trainer.fit()
        return meter.active_bytes() - before, result, trainer

    teacher = tiny.save(tmp_path / "large", hidden_size=256, intermediate_size=512)
    plain, _, kept = live_bytes(adapter_path=str(tmp_path / "plain"))
    found, result, kept_too = live_bytes(objective="distill", teacher=teacher)
    assert 0.9 < (found - plain) / (4 * 256 * tiny.VOCABULARY) < 1.9  # The whole is 19 times that.
    assert len(computed) == len(set(computed)) >= 22 + 5
    first, last = (event["loss"] for event in result.history if event["event"] == "validation")
    assert last < first
    computed.clear()
    live_bytes(objective="distill", teacher=teacher, beta=1, adapter_path=str(tmp_path / "again"))
    assert not computed
    assert kept.iter == kept_too.iter


def test_another_vocabulary_is_refused_before_any_weight_is_read(cli, config_file, tmp_path):
    teacher = Path(tiny.save(tmp_path / "other"))
    (teacher / "model.safetensors").unlink()
    file = teacher / "tokenizer.json"
    file.write_text(file.read_text().replace("<|im_end|>", "<|eot|>"))
    code, _, said = cli("lora", "-c", config_file(objective="distill", teacher=str(teacher)))
    assert (code, "another vocabulary" in said, "'<|eot|>' as token 4" in said) == (2, True, True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"teacher": None}, "needs a teacher"),
        ({"teacher": "./nowhere"}, "teacher: there is no folder"),
        ({"teacher": "tests/stored/v1/run"}, "is an adapter"),
        ({"beta": 2}, "from 0, the forward KL"),
        ({"on_policy": True, "sft_weight": 0.5}, "its own samples"),
        ({"on_policy": True}, "needs a prompt"),
    ],
)
def test_what_cannot_work_is_refused(train, teacher, settings, words):
    with pytest.raises(mlxtune.InputError, match=words):
        train(**{"objective": "distill", "teacher": teacher} | settings)


def test_a_run_resumes_only_with_its_teacher_and_keeps_its_beta(train, config, teacher, one_block):
    train(objective="distill", teacher=teacher, beta=0.1)
    with pytest.raises(mlxtune.InputError, match="the teacher has changed"):
        train(teacher=one_block, resume=True, iters=5)
    [start] = of_kind(train(resume=True, iters=5), "start")
    assert start.objective_settings["beta"] == 0.1


def test_eval_compares_any_run_in_divergence_and_plan_counts_the_teacher(
    cli, train, config, config_file, tmp_path, teacher
):
    settings = {"objective": "distill", "teacher": teacher, "iters": 20}
    train(**settings)
    train(adapter_path=str(tmp_path / "plain"), iters=20)
    runs = config["adapter_path"], tmp_path / "plain"
    results = json.loads(cli("eval", *runs, "--json", "--max-tokens", 1)[1])["results"]
    base, distilled, plain = (result["loss"] for result in results)
    assert distilled < base < plain
    with_it, without = (
        json.loads(cli("plan", "-c", config_file(**each), "--json")[1]) for each in (settings, {})
    )
    head = mx.load(f"{teacher}/model.safetensors")["model.embed_tokens.weight"].nbytes
    assert with_it["parts"]["weights"] - without["parts"]["weights"] == pytest.approx(head, 0.05)
    assert with_it["teacher_bytes"] > 0
