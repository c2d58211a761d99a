"""From a CSV file to three servers, which answer as `mlxtune chat` does with no flag or edit."""

import contextlib
import importlib.util
from pathlib import Path

import pytest
import transformers

from mlxtune.cli import main
from tests import tiny
from tests.export import servers, vocabularies
from tests.export.test_ollama import AWKWARD

SYSTEM_PROMPT = 'Be "brief".'
ANSWERS = {"Who?": "Juniper", "Where is it?": "back"}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.ollama(tmp_path_factory.mktemp("ollama")) as started:
        yield started


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder in which a 4-bit model has been tuned and exported."""
    folder = tmp_path_factory.mktemp("shipping")
    tiny.save(folder / "model", bits=4, num_hidden_layers=2, hidden_size=128, head_dim=32)
    rows = [f"{question},{answer}\n" for question, answer in ANSWERS.items()]
    (folder / "my-data.csv").write_text("prompt,completion\n" + "".join(rows * 4))
    first = "--model", "model", "--data", "my-data.csv", "--system-prompt", SYSTEM_PROMPT
    longer = "--iters", "150", "--learning-rate", "1e-3", "--batch-size", "4"
    with contextlib.chdir(folder):
        for command in (
            ["init", *first, *longer, "--output", "config.yaml"],
            ["train", "-c", "config.yaml"],
            ["export", "adapters", "--format", "gguf", "--output", "tuned.gguf"],
            ["export", "adapters", "--format", "merged", "--quantize", "--output", "tuned-model"],
        ):
            assert main(command) == 0
    return folder


@pytest.fixture
def expected(folder, cli, monkeypatch):
    """Each chat, with what `mlxtune chat` answers and the length of its prompt in training."""
    monkeypatch.chdir(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    cases = []
    for question, answer in ANSWERS.items():
        assert cli("chat", "adapters", "--prompt", question)[1] == f"{answer}\n"
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            [{"role": "system", "content": SYSTEM_PROMPT}, *chat],
            add_generation_prompt=True,
            return_dict=False,
        )
        cases.append((chat, servers.Answer(answer, "stop", len(prompt))))
    return cases


def test_ollama(expected, ollama):
    ollama.command("create", "tuned", "-f", "Modelfile")
    for chat, answer in expected:
        assert ollama.answer("tuned", chat) == answer
        assert ollama.command("run", "tuned", chat[0]["content"]).strip() == answer.text


@pytest.mark.parametrize(
    ("start", "export"),
    [(servers.llama_server, "tuned.gguf"), (servers.mlx_lm_server, "tuned-model")],
    ids=["llama-server", "mlx_lm.server"],
)
def test_through_the_openai_client(expected, start, export):
    with start(export) as server:
        for chat, answer in expected:
            assert servers.ask_through_openai(server, chat) == answer


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        ("llama3", tiny.TEMPLATE + "{{ mood }}{{ flags | tojson }}"),
        ("qwen2", tiny.TEMPLATE + "{{ mood }}{% if not enable_thinking %}<think>{% endif %}"),
        ("llama2", vocabularies.ROLES + "{{ mood }}"),
    ],
    ids=["llama3", "qwen2", "llama2"],
)
def test_llama_server_gives_the_model_the_tokens_of_training(exported, tmp_path, kind, template):
    model = vocabularies.save(tmp_path / "model", kind, template=template)
    variables = {"mood": AWKWARD, "flags": [True, None, 1.5], "enable_thinking": False}
    variables = {name: value for name, value in variables.items() if name in template}
    code, said, output = exported(
        "gguf", model=model, system_prompt=AWKWARD, chat_template_kwargs=variables
    )
    assert code == 0, said
    chat = [{"role": "user", "content": "Is it 12 o'clock?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    trained = tokenizer.apply_chat_template(
        [{"role": "system", "content": AWKWARD}, *chat],
        add_generation_prompt=True,
        tokenize=False,
        **variables,
    )
    with servers.llama_server(output) as server:
        prompt = server.post("/apply-template", json={"messages": chat}).json()["prompt"]
        tokens = server.post("/tokenize", json={"content": prompt, "add_special": True}).json()
        sampling = server.get("/props").json()["default_generation_settings"]["params"]
    expected = tokenizer.encode(trained, add_special_tokens=not trained.startswith("<s>"))
    assert tokens["tokens"] == expected
    assert sampling["temperature"] == 0


@pytest.mark.parametrize(
    "name",
    [
        "llama3_2",
        "tinyllama",
        "mistral_7b_v0_3",
        "mistral_nemo",
        "qwen2_5",
        "qwen3",
        "qwen3_5_think",
        "gemma3",
        "gemma4",
    ],
)
def test_a_published_template_prompts_alike_in_both_programs(exported, ollama, tmp_path, name):
    [trl] = importlib.util.find_spec("trl").submodule_search_locations
    template = Path(trl, "chat_templates", f"{name}.jinja").read_text("utf-8")
    model = tiny.save(tmp_path / "model", template=template, num_hidden_layers=1)
    variables = {"enable_thinking": False} if "enable_thinking" in template else {}
    code, said, output = exported(
        "gguf", model=model, iters=1, system_prompt=SYSTEM_PROMPT, chat_template_kwargs=variables
    )
    assert code == 0, said
    chat = [{"role": role, "content": f"By {role}."} for role in ("user", "assistant", "user")]
    trained = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(
        [{"role": "system", "content": SYSTEM_PROMPT}, *chat],
        add_generation_prompt=True,
        tokenize=False,
        **variables,
    )
    expected = trained.removeprefix("<s>")  # Both add it as they tokenize.
    with servers.llama_server(output) as server:
        assert server.post("/apply-template", json={"messages": chat}).json()["prompt"] == expected
    ollama.command("create", "published", "-f", output.with_name("Modelfile"))
    assert ollama.prompt("published", chat) == expected
