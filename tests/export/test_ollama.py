"""The Modelfile, read by an Ollama server that the test starts for itself."""

import shlex

import pytest
import transformers

from tests import tiny
from tests.export import servers, vocabularies

ODD = (
    '{% for m in messages %}{{ "{{" + m.role + "}} \\"\\"\\"" + m.content }}</s>{% endfor %}'
    '{% if add_generation_prompt %}{{ "{{assistant}} \\"\\"\\"" }}{% endif %}'
)
SYSTEM_IN_THE_LAST_TURN = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}{{ m.content }}</s>"
    "{% else %}[INST] {% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}: {% endif %}{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
NUMBERED = "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}"
AWKWARD = 'Say "hi" \\n {{ .Prompt }} {% x %} <end> é\u00a0👩‍🌾\t"""\nPARAMETER top_k 1\r\n"'
QUESTION = [{"role": "user", "content": "Is it 12 o'clock?"}]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as started:
        yield started


def create(ollama, output):
    ollama.command("create", "tuned", "-f", output.with_name("Modelfile"))
    return ollama.client.post("/api/show", json={"model": "tuned"}).json()


@pytest.mark.parametrize(
    "template", [None, ODD, SYSTEM_IN_THE_LAST_TURN], ids=["the model's", "odd", "like Mistral's"]
)
def test_ollama_prompts_as_training_did(exported, ollama, tmp_path, template):
    model = tiny.save(tmp_path / "model")
    settings = {"system_prompt": AWKWARD}
    if template:
        (tmp_path / "t.jinja").write_text(template)
        settings["chat_template"] = str(tmp_path / "t.jinja")
    code, said, output = exported("gguf", model=model, **settings)
    assert code == 0, said
    parameters = [line.split() for line in create(ollama, output)["parameters"].splitlines()]
    assert ["stop", '"</s>"'] in parameters
    others = {name: value for name, value in parameters if name != "stop"}
    assert others == {"temperature": "0", "repeat_penalty": "1"}

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    turns = [{"role": r, "content": f"turn {n}"} for n, r in enumerate(["user", "assistant"] * 3)]
    usual = [{"role": "system", "content": AWKWARD}]
    own = [{"role": "system", "content": "Be brief."}]
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    for sent, meant in [
        (turns[:1], usual + turns[:1]),
        (turns[:3], usual + turns[:3]),
        (own + turns[:5], own + turns[:5]),
    ]:
        expected = tokenizer.apply_chat_template(meant, **options).removeprefix("<s>")
        assert ollama.prompt("tuned", sent) == expected


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", "llama2"), ("llama", "llama3"), ("qwen3", "qwen2"), ("gemma3_text", "gemma")],
)
def test_ollama_s_own_tokenizers_read_the_file(exported, ollama, tmp_path, family, kind):
    model = vocabularies.save(tmp_path / "model", kind, family)
    code, said, output = exported("gguf", model=model)
    assert code == 0, said
    create(ollama, output)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert ollama.answer("tuned", QUESTION, most_tokens=1).prompt_tokens == len(prompt)


def test_gemma_4_gets_its_system_prompt_in_ollama_s_own_format(exported, ollama, tmp_path):
    model = vocabularies.save(
        tmp_path / "model",
        "gemma",
        "gemma4_text",
        num_hidden_layers=4,
        vocab_size_per_layer_input=vocabularies.SIZE,
    )
    code, said, output = exported("gguf", model=model, system_prompt='Say\n"hi"')
    assert code == 0, said
    create(ollama, output)
    assert '\nSay\n"hi"<turn|>' in ollama.prompt("tuned", QUESTION)


def test_the_printed_commands_work_with_an_awkward_name(train, config, cli, ollama, tmp_path):
    train(iters=1, val_batches=0)
    (tmp_path / "Modelfile").write_text("mine")
    output = tmp_path / 'My "best" $model\'s #1.gguf'
    _, _, said = cli("export", config["adapter_path"], "--format", "gguf", "--output", output)
    commands = [shlex.split(line) for line in said.splitlines() if line.startswith("  ")]
    (_, *creating), (_, _, name) = (words for words in commands if words[0] == "ollama")
    ollama.command(*creating)
    assert ollama.answer(name, QUESTION, most_tokens=1).prompt_tokens > 0
    assert (tmp_path / "Modelfile").read_text() == "mine"


def test_a_template_that_go_cannot_follow_is_left_to_the_gguf_file(exported, ollama, tmp_path):
    (tmp_path / "t.jinja").write_text(NUMBERED)
    _, said, output = exported("gguf", chat_template=str(tmp_path / "t.jinja"), system_prompt="Hi")
    assert "could not be translated" in said
    assert "TEMPLATE" not in output.with_name("Modelfile").read_text()
    assert create(ollama, output)["system"] == "Hi"
