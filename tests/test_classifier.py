"""Choosing among labels, against brute force: a plain forward pass of each label's training row."""

import itertools
import json
import math
from contextlib import contextmanager

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, pre_tokenizers, trainers

import mlxtune
from mlxtune.data.encode.requests import read_exchange
from mlxtune.data.splits import without_rows
from mlxtune.generation.cache_layout import CacheLayout
from mlxtune.model.files import ModelFiles
from mlxtune.prediction.classifier import Classifier
from mlxtune.session.inference import inference_session
from tests import tiny, zoo
from tests.data import templates
from tests.vision import tiny as tiny_vision
from tests.vision.oracle import Oracle

# Some are the start of others, and the first letter that leads to most labels has no sure one.
LABELS = ["card", "card_arrival", "card_linking", "cash", "case", "cat", "top", "top_up", "é", "x"]
REQUESTS = ["hi", "Where is my card?", "a", "I would like to top it up, please", "12 + 7", "why"]

EMPTY_THOUGHT_ON_DEMAND = templates.QWEN3.replace(
    "assistant\n{% endif %}",
    "assistant\n{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
)


@contextmanager
def session_of(folder, **settings):
    config = mlxtune.Config(model=str(folder), adapter_path="", train=False, **settings)
    files = ModelFiles.of(config)
    with inference_session(config, files, without_rows(config, files)) as session:
        yield session


def prompts_of(session, records):
    encoder, features = session.data.encoder, session.config.features
    return [
        encoder.prompt(read_exchange(each, features, encoder.format).prompt) for each in records
    ]


def brute_force(rows, logits_of):
    """Return each label's probability from its whole row, normalized over its rivals' tokens."""
    probabilities = []
    for number, row in enumerate(rows):
        logits = np.array(logits_of(number), np.float64)
        logprob = 0.0
        for place in range(1, len(row)):
            rivals = list({other[place] for other in rows if other[:place] == row[:place]})
            scores = logits[place - 1]
            if len(rivals) > 1:
                logprob += scores[row[place]] - np.logaddexp.reduce(scores[rivals])
        probabilities.append(math.exp(logprob))
    assert sum(probabilities) == pytest.approx(1, abs=1e-4)
    return probabilities


def check(folder, records=None, labels=LABELS, model=None, **settings):
    """Compare the choices with brute force, and return each row's probabilities."""
    records = records or [{"prompt": request} for request in REQUESTS]
    with session_of(folder, **settings) as session:
        encoder, features = session.data.encoder, session.config.features
        choices = Classifier(session, labels).choose(prompts_of(session, records))
    model = model or mlx_lm.load(str(folder))[0]
    found = []
    for record, choice in zip(records, choices, strict=True):
        rows = [encoder(record | {"completion": each}, features).tokens.tolist() for each in labels]
        width = max(map(len, rows))
        logits = model(mx.array([row + [0] * (width - len(row)) for row in rows]))
        expected = brute_force(rows, logits.__getitem__)
        assert choice.label == labels[np.argmax(expected)]
        assert choice.probability == pytest.approx(max(expected), rel=1e-4)
        found.append(expected)
    return found


def with_merges(folder):
    """Give the model a tokenizer in which a space or a letter merges with what follows it."""
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    trainer = trainers.BpeTrainer(
        vocab_size=tiny.VOCABULARY,
        special_tokens=tiny.SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"is {label} is{label}" for label in LABELS], trainer)
    tokenizer.save(f"{folder}/tokenizer.json")
    return folder


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text", "qwen3_5", "qwen3_moe"])
def test_the_choice_is_the_most_likely_label(tmp_path, family):
    check(tiny.save(tmp_path / "model", family), tile_tokens=16)


@pytest.mark.parametrize("family", ["gpt_bigcode", "llama4"])
def test_a_model_that_takes_no_batch_chooses_row_by_row(tmp_path, family):
    model = zoo.model(family)
    (tmp_path / "config.json").write_text(json.dumps(zoo.config(family)))
    model.save_weights(str(tmp_path / "model.safetensors"))
    tiny.save_tokenizer(tmp_path)

    check(tmp_path, [{"prompt": request} for request in REQUESTS[:3]], model=model)


def test_the_search_leaves_the_likeliest_first_token_if_its_labels_share_it(one_block):
    labels = ["".join(letters) for letters in itertools.product("abcd", repeat=3)]
    labels = [label for label in labels if label[0] != "d" or label[1] == "a"]

    found = check(one_block, labels=labels)

    def likeliest_start(probabilities):
        pairs = list(zip(labels, probabilities, strict=True))
        return max("abcd", key=lambda start: sum(p for label, p in pairs if label[0] == start))

    assert any(labels[np.argmax(row)][0] != likeliest_start(row) for row in found)


@pytest.mark.parametrize(
    "name", ["LLAMA3", "MISTRAL", "GEMMA", "QWEN3", "R1", "HARMONY", "NO_MARKER", "TOOLS_MOVE"]
)
def test_labels_have_the_tokens_that_training_gives_them_under_a_template(tmp_path, name):
    folder = tiny.save(tmp_path / "model", template=getattr(templates, name), num_hidden_layers=1)
    records = [{"prompt": request} for request in REQUESTS[:2]]

    check(with_merges(folder), records, system_prompt="Sort it.")


def test_a_row_may_switch_thinking_for_itself(tmp_path):
    folder = tiny.save(tmp_path / "model", template=EMPTY_THOUGHT_ON_DEMAND, num_hidden_layers=1)
    variables = [{"enable_thinking": True}, {"enable_thinking": False}]

    check(folder, [{"prompt": "hi", "chat_template_kwargs": each} for each in variables])


def test_without_a_template_a_label_may_merge_with_the_end_of_its_prompt(tmp_path):
    folder = with_merges(tiny.save(tmp_path / "model", num_hidden_layers=1))
    prompts = ["The topic of this long request is ", "It is", "Café:\n", " ", "ca"]

    check(folder, [{"prompt": prompt} for prompt in prompts], chat_template="none")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_label_is_chosen_for_an_image(tmp_path, family):
    folder = tiny_vision.save(tmp_path / "model", family)
    labels = LABELS[:5]
    requests = [["What?", tiny_vision.picture(0)], [tiny_vision.picture(1, (24, 56)), "And this?"]]
    with session_of(folder, vision=True) as session:
        encoder, features = session.data.encoder, session.config.features
        records = [{"messages": tiny_vision.chat(request)} for request in requests]
        tagged = [encoder.images.taken_out(each, features, tmp_path)[0] for each in records]
        choices = Classifier(session, labels).choose(prompts_of(session, tagged))

    oracle = Oracle(folder)
    for request, choice in zip(requests, choices, strict=True):
        inputs = [oracle.inputs(tiny_vision.chat(request, label)) for label in labels]
        rows = [each["input_ids"][0].tolist() for each in inputs]
        expected = brute_force(rows, [oracle.logits(each) for each in inputs].__getitem__)
        assert choice.label == labels[np.argmax(expected)]
        assert choice.probability == pytest.approx(max(expected), rel=1e-3)


def test_a_row_gets_the_same_alone_and_in_any_batch(one_block, monkeypatch):
    with session_of(one_block) as session:
        prompts = prompts_of(session, [{"prompt": request} for request in REQUESTS * 2])
        classifier = Classifier(session, LABELS)
        alone = [classifier.choose([prompt])[0] for prompt in prompts]
        monkeypatch.setattr("mlxtune.prediction.classifier._MOST_ROWS_AT_ONCE", 5)
        together = classifier.choose(prompts)

    assert [each.label for each in together] == [each.label for each in alone]
    expected = [each.probability for each in alone]
    assert [each.probability for each in together] == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def positions(monkeypatch):
    """The number of positions in each call of a llama."""
    counts = []
    call = llama.LlamaModel.__call__

    def counted(model, tokens, *args, **kwargs):
        counts.append(tokens.size)
        return call(model, tokens, *args, **kwargs)

    monkeypatch.setattr(llama.LlamaModel, "__call__", counted)
    return counts


def scaled_head(folder, factor):
    """Make the model as sure of its tokens as a tuned one is."""
    file = f"{folder}/model.safetensors"
    weights = mx.load(file)
    weights["lm_head.weight"] *= factor
    mx.eval(tree_flatten(weights))
    mx.save_safetensors(file, weights, {"format": "pt"})
    return folder


def test_a_thousand_labels_cost_a_sure_model_only_the_tokens_up_to_its_last_fork(
    tmp_path, positions
):
    folder = scaled_head(tiny.save(tmp_path / "model", num_hidden_layers=1), 1000)
    labels = [f"{a}_of_{b}{c}_and_so_on" for a, b, c in itertools.product(range(10), repeat=3)]
    requests = [f"{letter} is a request" for letter in "abcdefghijklmnop"]
    with session_of(folder, system_prompt="Sort the request. " * 5) as session:
        prompts = prompts_of(session, [{"prompt": request} for request in requests])
        classifier = Classifier(session, labels)
        classifier.choose(prompts[:1])  # The guard takes its measurements.
        positions.clear()
        classifier.choose(prompts)

    own = len(f"{requests[0]}_\n_assistant\n")  # The template has two special tokens there.
    shared = len(prompts[0]) - own
    assert sum(positions) <= shared + len(prompts) * (own + len("0_of_0"))
    assert len(positions) <= 7


def test_no_more_rows_run_at_once_than_the_budget_has_room_for(one_block, positions, monkeypatch):
    with session_of(one_block) as session:
        prompts = prompts_of(session, [{"prompt": letter} for letter in "abcdefgh"])
        classifier = Classifier(session, ["x", "y"])
        expected = classifier.choose(prompts)
        assert positions[-1] == 8
        room = session.guard._room(session.guard._budget)
        monkeypatch.setattr(
            CacheLayout, "line_bytes", lambda *_: int(room / 4.5)
        )  # Two for each row.
        found = classifier.choose(prompts)

    assert positions[-1] == 2
    assert [each.label for each in found] == [each.label for each in expected]


def test_a_single_label_needs_no_pass(one_block, positions):
    with session_of(one_block) as session:
        classifier = Classifier(session, ["only"])
        classifier.choose([[1, 9]])
        positions.clear()
        [choice] = classifier.choose([[1, 9]])

    assert (choice.label, choice.probability, positions) == ("only", 1, [])


def test_labels_that_the_template_writes_alike_are_pointed_out(tmp_path, caplog):
    folder = tiny.save(tmp_path / "model", template=templates.LLAMA3, num_hidden_layers=1)
    with session_of(folder) as session:
        [choice] = Classifier(session, ["a", "a "]).choose(prompts_of(session, [{"prompt": "hi"}]))

    assert choice.label == "a"
    assert "labels-alike" in [getattr(record, "key", None) for record in caplog.records]


def test_a_model_that_gives_nan_has_no_probability(tmp_path, caplog):
    folder = scaled_head(tiny.save(tmp_path / "model", num_hidden_layers=1), math.nan)
    with session_of(folder) as session:
        [choice] = Classifier(session, LABELS).choose(prompts_of(session, [{"prompt": "hi"}]))

    assert choice.label in LABELS
    assert math.isnan(choice.probability)
    assert "logits-not-finite" in [getattr(record, "key", None) for record in caplog.records]
