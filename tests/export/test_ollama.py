"""The Modelfile, read by an Ollama server that the test starts for itself."""

import os
import socket
import subprocess
import time

import httpx
import pytest
import transformers

from tests import tiny
from tests.export.test_gguf import write_base
from tests.programs import program

ODD = (
    '{% for m in messages %}{{ "{{" + m.role + "}} \\"\\"\\"" + m.content }}</s>{% endfor %}'
    '{% if add_generation_prompt %}{{ "{{assistant}} \\"\\"\\"" }}{% endif %}'
)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Its environment for commands, and a client."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    environment["HOME"] = str(tmp_path_factory.mktemp("ollama"))
    command = [program("ollama"), "serve"]
    silent = subprocess.DEVNULL

    def is_answering():
        listing = subprocess.run([program("ollama"), "list"], env=environment, capture_output=True)
        return listing.returncode == 0

    with subprocess.Popen(command, env=environment, stdout=silent, stderr=silent) as server:
        client = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=120)
        while server.poll() is None and not is_answering():
            time.sleep(0.1)
        yield environment, client
        server.terminate()


@pytest.mark.parametrize("template", [None, ODD], ids=["the model's", "one of our own"])
def test_ollama_prompts_as_training_did(exported, ollama, tmp_path, template):
    model = tiny.save(tmp_path / "model")
    settings = {"system_prompt": 'Say "hi".'}
    if template:
        (tmp_path / "t.jinja").write_text(template)
        settings["chat_template"] = str(tmp_path / "t.jinja")
    code, said, output = exported("gguf", model=model, **settings)
    assert code == 0, said
    write_base(output.with_name("base.gguf"), model, "llama")
    environment, client = ollama
    command = [program("ollama"), "create", "tuned", "-f", output.with_name("Modelfile")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shown = client.post("/api/show", json={"model": "tuned"}).json()
    assert "ADAPTER" in shown["modelfile"]
    assert '"</s>"' in shown["parameters"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    turns = [{"role": r, "content": f"turn {n}"} for n, r in enumerate(["user", "assistant"] * 3)]
    usual = [{"role": "system", "content": 'Say "hi".'}]
    own = [{"role": "system", "content": "Be brief."}]
    for sent, meant in [(turns[:1], usual + turns[:1]), (own + turns[:5], own + turns[:5])]:
        request = {"model": "tuned", "messages": sent, "stream": False, "_debug_render_only": True}
        answer = client.post("/api/chat", json=request).json()
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        expected = tokenizer.apply_chat_template(meant, **options).removeprefix("<s>")
        assert answer.get("_debug_info", {}).get("rendered_template") == expected, answer


def test_an_earlier_modelfile_stays(exported, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "Modelfile").write_text("mine")
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}"
    )
    _, said, output = exported("gguf", chat_template=str(tmp_path / "t.jinja"))
    assert output.with_name("Modelfile").read_text() == "mine"
    assert "TEMPLATE" not in output.with_name("gguf.Modelfile").read_text()
    assert "could not be translated" in said
