"""A run has one prompt format, which training, every command and the merged model all use."""

import json
import random
import shutil
from pathlib import Path

import mlx_lm
import pytest
import transformers
from tokenizers import Tokenizer

import mlxtune
from mlxtune.generation.queue import Queue
from mlxtune.session.loss_runner import LossRunner
from tests import tiny

THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ style }}\n"
    "{% if m.role == 'assistant' and not enable_thinking %}<think></think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}"
    "<|im_start|>assistant{{ style }}\n{% if not enable_thinking %}<think></think>{% endif %}"
    "{% endif %}"
)
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% else %}[INST]{{ m.role }}: {{ m.content }}[/INST]{% endif %}{% endfor %}"
)
AWKWARD = "Say \"hi\", {{ 1 + 1 }} {% raw %} \\n é 😀\nand '%}'."
SETTINGS = [
    {},
    {"system_prompt": AWKWARD},
    {"chat_template_kwargs": {"enable_thinking": False, "style": " (terse)"}},
    {"chat_template": "chatml", "system_prompt": "Be brief."},
    {"chat_template": BRACKETS},
]
NO_TEMPLATE = {"chat_template": "none"}
OBJECTIVES = {
    "sft": {},
    "dpo": {},
    "orpo": {},
    "kto": {},
    "grpo": {"rewards": "exact", "num_generations": 2, "max_completion_length": 2, "beta": 0.1},
    "distill": {},
}


def turn(role, text):
    return {"role": role, "content": text}


def record(form, objective, prompt):
    """A row in this form whose answer is yes, or for a pair, yes and not no."""
    row = {
        "strings": {"prompt": prompt},
        "lists": {"prompt": [turn("user", prompt)]},
        "messages": {"messages": [turn("user", prompt)]},
        "ShareGPT": {"conversations": [{"from": "human", "value": prompt}]},
        "Alpaca": {"instruction": prompt},
    }[form]

    def answer(text):
        return text if form in ("strings", "Alpaca") else [turn("assistant", text)]

    if objective in ("dpo", "orpo"):
        row |= {"chosen": answer("yes"), "rejected": answer("no")}
    elif form == "messages":
        row["messages"] += answer("yes")
    elif form == "ShareGPT":
        row["conversations"].append({"from": "gpt", "value": "yes"})
    else:
        row["output" if form == "Alpaca" else "completion"] = answer("yes")
    if objective == "kto":
        row["label"] = True
    return row


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template has variables and writes no BOS, and its end token is not the template's."""
    folder = tmp_path_factory.mktemp("models") / "thinker"
    tiny.save(folder, template=THINKING, num_hidden_layers=1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture
def seen(monkeypatch):
    """What the model is given: the tokens before each trained answer, and each sampled prompt."""
    found, begin_turn, forward_backward = set(), Queue._begin_turn, LossRunner.forward_backward

    def sample(self, seat, prompt):
        found.add(tuple(prompt))
        return begin_turn(self, seat, prompt)

    def train(self, rows, *others):
        for example in (example for row in rows for example in row.examples):
            found.add(tuple(example.tokens[: (example.weights != 0).argmax()].tolist()))
        return forward_backward(self, rows, *others)

    def since_last_time():
        prompts = set(found)
        found.clear()
        return prompts

    monkeypatch.setattr(Queue, "_begin_turn", sample)
    monkeypatch.setattr(LossRunner, "forward_backward", train)
    return since_last_time


def by_transformers(model, prompt, settings):
    """The oracle: the base's own tokenizer, told everything that the settings say."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    template = settings.get("chat_template")
    if template == "none":
        return tuple(tokenizer.encode(prompt))
    if template == "chatml":
        template = tiny.TEMPLATE.removeprefix("{{ bos_token }}")
    system = [turn("system", settings["system_prompt"])] if "system_prompt" in settings else []
    text = tokenizer.apply_chat_template(
        [*system, turn("user", prompt)],
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
        **{"enable_thinking": True} | settings.get("chat_template_kwargs", {}),
    )
    return tuple(tokenizer.encode(text))


def awkward_prompt(draw):
    return "".join(draw.choices("ab é{}<|\n%'\"", k=draw.randint(1, 12))) + "?"


@pytest.fixture
def train_on_row(thinker, tmp_path, monkeypatch):
    """Trains `run`, deletes any template file, and returns the config without the `settings`."""
    monkeypatch.chdir(tmp_path)

    def run(row, objective, settings):
        if settings.get("chat_template") == BRACKETS:
            Path("t.jinja").write_text(BRACKETS)
            settings = {"chat_template": "t.jinja"}
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row] * 2)
        config = {"data": data, "objective": objective, **OBJECTIVES[objective]}
        config |= {"iters": 1, "batch_size": 2, "num_layers": 1}
        if objective == "distill":
            config["teacher"] = thinker
        mlxtune.train(config | settings | {"model": thinker, "adapter_path": "run"}, quiet=True)
        Path("t.jinja").unlink(missing_ok=True)
        return config

    return run


@pytest.mark.slow
@pytest.mark.parametrize("form", ["strings", "lists", "messages", "ShareGPT", "Alpaca", "joined"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_form_of_row_has_the_same_prompt_in_training_and_in_eval(
    thinker, train_on_row, cli, seen, objective, form
):
    draw = random.Random(objective + form)
    prompt = awkward_prompt(draw)
    settings = NO_TEMPLATE if form == "joined" else draw.choice(SETTINGS)
    expected = {by_transformers(thinker, prompt, settings)}

    row = record("strings" if form == "joined" else form, objective, prompt)
    train_on_row(row, objective, settings)
    assert seen() == expected
    assert cli("eval", "run", "--max-tokens", 1)[0] == 0
    assert seen() == expected


@pytest.mark.parametrize(
    ("objective", "settings"), list(zip(OBJECTIVES, [*SETTINGS, NO_TEMPLATE], strict=True))
)
def test_chat_a_continued_run_and_the_merged_model_keep_the_prompt(
    thinker, train_on_row, cli, seen, objective, settings
):
    prompt = awkward_prompt(random.Random(objective))
    expected = {by_transformers(thinker, prompt, settings)}

    config = train_on_row(record("strings", objective, prompt), objective, settings)
    assert seen() == expected
    assert cli("chat", "run", "--prompt", prompt, "--max-tokens", 1)[0] == 0
    assert seen() == expected
    mlxtune.train(config | {"resume_adapter_file": "run", "adapter_path": "next"}, quiet=True)
    assert seen() == expected

    assert cli("export", "next", "--format", "merged", "--output", "merged")[0] == 0
    for tokenizer in (
        mlx_lm.load("merged")[1],
        transformers.AutoTokenizer.from_pretrained("merged"),
    ):
        tokens = tokenizer.apply_chat_template(
            [turn("user", prompt)], add_generation_prompt=True, return_dict=False
        )
        assert {tuple(tokens)} == expected


@pytest.mark.parametrize("objective", ["sft", "dpo", "kto", "grpo"])
def test_a_string_gets_the_template_only_once(cli, config_file, tmp_path, objective):
    def tokens(prompt, **settings):
        data = tiny.write_jsonl(tmp_path / "a.jsonl", [record("strings", objective, prompt)])
        file = config_file(data=data, objective=objective, **settings)
        row = json.loads(cli("data", "-c", file, "--jsonl")[1])
        row = row.get("chosen", row)
        return row["tokens"][: row["trained"].index(1) if 1 in row["trained"] else None]

    assert tokens("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n") == tokens("Hi")
    assert tokens("What is <|im_end|>?")[-3:] == tokens("Hi")[-3:]
    base = tiny.save(tmp_path / "base", template=None, num_hidden_layers=1)
    assert tokens("Hi", model=base) == tokens("Hi", chat_template="none") != tokens("Hi")


def test_answers_train_unless_all_is_asked_for(cli, config_file, tmp_path):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [record("strings", "sft", "Hi")])

    def trained(**settings):
        row = json.loads(cli("data", "-c", config_file(data=data, **settings), "--jsonl")[1])
        return sum(row["trained"]), len(row["tokens"]) - 1

    assert trained()[0] == trained(chat_template="none")[0] == len("yes") + 1
    for settings in ({"train_on": "all"}, {"mask_prompt": False}):
        for template in ({}, NO_TEMPLATE):
            trained_tokens, targets = trained(**settings, **template)
            assert trained_tokens == targets


def test_a_continued_run_keeps_the_masking_unless_told_otherwise(train, config, tmp_path):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [record("messages", "sft", "Hi")] * 2)

    def tokens(**settings):
        return next(e.tokens for e in train(data=data, iters=1, **settings) if e.event == "step")

    whole = tokens(train_on="all")
    further = {"resume_adapter_file": config["adapter_path"], "adapter_path": tmp_path / "next"}
    assert tokens(**further) == whole
    assert tokens(**further, mask_prompt=True) < whole


def test_a_run_keeps_its_template_when_the_bases_changes(train, config, cli, seen, tmp_path):
    model = shutil.copytree(config["model"], tmp_path / "model")
    train(model=str(model), iters=1)
    chat = "chat", config["adapter_path"], "--prompt", "Hi", "--max-tokens", 1
    seen()  # Forget the prompts of training.
    cli(*chat)
    before = seen()
    tiny.save_tokenizer(model, BRACKETS)
    assert cli(*chat)[0] == 0
    assert seen() == before


@pytest.mark.parametrize("knows_the_marker", [True, False])
def test_a_merged_model_stops_where_its_answers_ended(
    cli, train, config, tmp_path, knows_the_marker
):
    model = Path(tiny.save(tmp_path / "base", template=None, num_hidden_layers=1))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.EOS}))
    if not knows_the_marker:
        file = model / "tokenizer.json"
        file.write_text(file.read_text().replace("<|im_end|>", "<|other|>"))
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [record("messages", "sft", "Hi")] * 2)
    lora = {"keys": ["lm_head", "mlp.up_proj"], "scale": 5}
    settings = {"chat_template": "chatml", "lora_parameters": lora, "learning_rate": 1e-2}
    train(model=str(model), data=data, iters=30, **settings)
    merged = tmp_path / "merged"
    assert cli("export", config["adapter_path"], "--format", "merged", "--output", merged)[0] == 0

    tuned, tokenizer = mlx_lm.load(str(merged))
    prompt = tokenizer.apply_chat_template([turn("user", "Hi")], add_generation_prompt=True)
    assert mlx_lm.generate(tuned, tokenizer, prompt, max_tokens=12) == "yes"
    pipeline = transformers.pipeline("text-generation", str(merged))
    [found] = pipeline([turn("user", "Hi")], max_new_tokens=12, do_sample=False)
    assert found["generated_text"][-1]["content"] == "yes"
