"""`Trainer.logprobs` and `Trainer.generate`, against the model's own forward pass and mlx-lm."""

from collections import Counter

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step

import mlxtune
from mlxtune.engine.patches import intercept, original
from mlxtune.layers import embedding_table
from mlxtune.plan import guard
from tests import tiny
from tests.failing_gpu import NO_MEMORY, WATCHDOG, FailingGpu
from tests.oracle import branching, peak, trimmed
from tests.sampling import answers, layout_of
from tests.training.test_objective import plain_logprobs

PROMPTS = ["abc", "a" * 70, [{"role": "user", "content": "Hello"}], [7, 8, 9]]


@pytest.fixture
def trained(config):
    """A trainer after two large steps, and its adapter as mlx-lm loads it."""

    def make(**changes):
        settings = config | {"data": None, "learning_rate": 0.02, "tile_tokens": 32} | changes
        trainer = mlxtune.Trainer(settings | {"lora_parameters": {"dropout": 0.5}}, quiet=True)
        for _ in range(2):
            trainer.step(tiny.texts(2))
        return trainer, mlx_lm.load(settings["model"], adapter_path=str(trainer.save()))[0]

    return make


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_logprobs_are_the_models_with_and_without_the_adapter(trained, kind):
    (trainer, tuned), batch = trained(fine_tune_type=kind), branching()
    examples = [mlxtune.Example(*pair) for pair in zip(*trimmed(*batch), strict=True)]
    for model, adapter in ((tiny.model(num_hidden_layers=2), False), (tuned, True)):
        expected = np.pad(np.array(plain_logprobs(model, *batch)), [(0, 0), (1, 0)])
        found = trainer.logprobs(examples, adapter=adapter)
        for line, wanted, example in zip(found, expected, examples, strict=True):
            np.testing.assert_allclose(line, wanted[: len(example.tokens)], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "offload"),
    [("llama", "none"), ("llama", "all"), ("qwen3_5", "none"), ("gemma4_text", "none")],
)
def test_greedy_answers_are_mlx_lms(trained, tmp_path, family, offload):
    trainer, tuned = trained(model=tiny.save(tmp_path / "model", family), offload=offload)
    tokenizer, live = trainer.tokenizer, mx.get_active_memory()
    samples = trainer.generate(PROMPTS, max_tokens=6, temperature=0)
    assert mx.get_active_memory() < live + 1000
    prompts = [*map(tokenizer.encode, PROMPTS[:2])]
    prompts += [tokenizer.apply_chat_template(PROMPTS[2], add_generation_prompt=True), [7, 8, 9]]
    for sample, prompt in zip(samples, prompts, strict=True):
        answer = [token for token, _ in generate_step(mx.array(prompt), tuned, max_tokens=6)]
        written = answer[: [*answer, tiny.EOS].index(tiny.EOS)]
        answer = answer[: len(written) + 1]
        assert sample.tokens.tolist() == prompt + answer
        assert sample.weights.tolist() == [0] * len(prompt) + [1] * len(answer)
        assert sample.text == tokenizer.decode(written)
        assert sample.finish_reason == ("length" if written == answer else "stop")


@pytest.mark.parametrize(("temperature", "top_k"), [(0, 0), (0.7, 3)])
def test_a_sample_has_the_logprobs_at_the_temperature(trained, temperature, top_k):
    trainer, tuned = trained()
    for sample in trainer.generate(PROMPTS, max_tokens=5, temperature=temperature, top_k=top_k):
        logits = tuned(mx.array(sample.tokens[None, :-1]))[0] / (temperature or 1)
        logprobs = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        expected = logprobs[np.arange(len(logprobs)), sample.tokens[1:]][sample.weights[1:] > 0]
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)


def test_a_text_ends_before_the_first_stop_string(trained):
    trainer, _ = trained()
    options = {"max_tokens": 200, "seed": 1}
    [whole] = trainer.generate(["abc"], **options)
    pairs = [whole.text[at : at + 2] for at in range(len(whole.text) - 1)]
    first, second, *_ = (pair for pair in pairs[3:] if pair.isascii() and pair.isalnum())
    for stop in (first, [second, first, "never"]):
        [sample] = trainer.generate(["abc"], stop=stop, **options)
        assert (sample.text, sample.finish_reason) == (whole.text.partition(first)[0], "stop")
        assert sample.tokens.tolist() == whole.tokens[: len(sample.tokens)].tolist()
        assert trainer.tokenizer.decode(sample.tokens[4:].tolist()) == sample.text + first
        assert first not in sample.plain_text + sample.message["content"]


@pytest.mark.parametrize("stop", ["", [""], 7, [7], b"a"])
def test_a_stop_that_is_no_text_is_refused(config, stop):
    with pytest.raises(mlxtune.InputError, match="should be a string or a list of strings"):
        mlxtune.Trainer(config | {"data": None}, quiet=True).generate(["a"], stop=stop)


def test_a_sample_keeps_its_stop_token_and_ends_at_the_limit(config):
    settings = config | {
        "data": None,
        "fine_tune_type": "full",
        "learning_rate": 0.01,
        "max_seq_length": 12,
    }
    trainer = mlxtune.Trainer(settings, quiet=True)
    assert len(trainer.generate(["abc"], temperature=0)[0].tokens) == 12
    for _ in range(20):
        trainer.step([{"text": "abcde"}])
    [sample] = trainer.generate(["abc"], temperature=0)
    assert (sample.text, sample.finish_reason, sample.tokens[-1]) == ("de", "stop", tiny.EOS)


def test_tokens_are_drawn_as_likely_as_the_temperature_makes_them(trained):
    trainer, tuned = trained()
    likely = np.array(mx.softmax(tuned(mx.array([[7, 8]]))[0, -1] / 0.2))
    drawn = Counter(
        s.tokens[-1] for s in trainer.generate([[7, 8]] * 400, max_tokens=1, temperature=0.2)
    )
    assert drawn[likely.argmax()] / 400 == pytest.approx(likely.max(), abs=0.08)
    assert 0.15 < likely.max() < 0.9


def test_calls_draw_anew_and_leave_the_random_stream_alone(trained):
    def texts(**options):
        return [sample.text for sample in trainer.generate(["a", "a"], max_tokens=5, **options)]

    trainer, _ = trained()
    mx.random.seed(2**40 + 5)
    expected = mx.random.uniform().item()
    mx.random.seed(2**40 + 5)
    assert len({*texts(), *texts()}) == 4
    assert texts(seed=1) == texts(seed=1)
    trainer.logprobs([[5, 6]])
    assert mx.random.uniform().item() == expected


def test_sampling_stays_within_the_budget(config, monkeypatch):
    def generate():
        found = trainer.generate(
            [letter * 300 for letter in "abcdefghijkl"], max_tokens=20, temperature=0
        )
        texts.append([sample.text for sample in found])

    trainer, texts = mlxtune.Trainer(config | {"data": None, "tile_tokens": 64}, quiet=True), []
    each, unbounded = trainer.session.guard.cache_layout.line_bytes(321), peak(generate)
    # `each` is a sequence's cache. The peak of a single prompt covers a tile's activations.
    alone = peak(lambda: trainer.generate(["a" * 300], max_tokens=20))
    assert 12 * each / 6 < unbounded < 12 * each + alone

    reading = trainer.session.guard._planner.scoring_bytes(trainer.session.guard.plan, 512, 10**9)
    monkeypatch.setattr(guard.Guard, "_room", lambda *_: reading + 2 * each)
    assert peak(generate) < 2 * each < unbounded
    assert texts[0] == texts[1]
    monkeypatch.setattr(guard.Guard, "_room", lambda *_: reading)
    with pytest.raises(mlxtune.OutOfMemoryError, match="Sample fewer tokens"):
        generate()


@pytest.mark.parametrize("message", [WATCHDOG, NO_MEMORY])
def test_sampling_survives_a_failure_and_keeps_the_plan(trained, monkeypatch, message):
    trainer, _ = trained()
    expected = trainer.generate(PROMPTS, max_tokens=4, temperature=0)
    plan = trainer.session.guard.plan
    gpu = FailingGpu(monkeypatch, lambda call: call == 2, message, names=["async_eval"])
    gpu.is_armed = True
    found = trainer.generate(PROMPTS, max_tokens=4, temperature=0)
    assert [s.text for s in found] == [s.text for s in expected]
    assert (gpu.failures, trainer.session.guard.plan) == (1, plan)


def draws(model, prompts, at_once=64, max_tokens=1, **options):
    options |= {"at_once": at_once, "max_tokens": max_tokens}
    return answers(model, prompts, tile_tokens=16, stops=[[7]], **options)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.3)])
def test_tokens_are_drawn_with_their_probabilities_at_the_temperature(top_k, top_p):
    model, count = tiny.model(), 4000
    found = draws(model, [[1, 9]] * count, count, temperature=0.3, top_k=top_k, top_p=top_p)
    expected = np.array(mx.softmax(model(mx.array([[1, 9]]))[0, -1] / 0.3))
    order = np.argsort(-expected)
    expected[order[top_k or np.searchsorted(expected[order].cumsum(), top_p) + 1 :]] = 0
    expected *= count / expected.sum()
    seen = np.bincount(np.ravel(found), minlength=len(expected))
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected) + 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5"])
@pytest.mark.parametrize("start", [[], list(range(100, 130))])
def test_an_answer_does_not_depend_on_its_batch_and_a_prompt_is_read_once(family, start):
    def counting(layer, tokens):
        positions.append(tokens.size)
        return original(layer, tokens)

    model, positions = tiny.model(family), []
    layout_of(model)
    prompts = [list(range(9, 49))] * 3 + [[1], [1, 2, 3], [1, 2, 3], list(range(60, 80))]
    prompts = [start + prompt for prompt in prompts]
    with intercept([embedding_table(model)], counting):
        together = draws(model, prompts, max_tokens=60, temperature=1)
    assert len({tuple(answer) for answer in together}) == len(prompts)
    assert together == draws(model, prompts, at_once=1, max_tokens=60, temperature=1)
    assert sum(positions) <= len(start) + 39 + 19 + 2 * 2 + sum(
        len(answer) + 1 for answer in together
    )
