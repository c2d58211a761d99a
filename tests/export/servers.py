"""Ollama, llama-server and mlx_lm.server, each started on a free port of this machine."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai

from tests.programs import program

_HOST = "127.0.0.1"
_LONGEST_START_SECONDS = 180
_MOST_TOKENS = 64


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str
    prompt_tokens: int


@dataclass(frozen=True)
class Ollama:
    environment: dict
    client: httpx.Client

    def command(self, *arguments, folder=None):
        """Run one of its commands, and return what that prints."""
        done = subprocess.run(
            [program("ollama"), *arguments],
            env=self.environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def chat(self, model, messages, **more):
        request = {"model": model, "messages": messages, "stream": False, **more}
        reply = self.client.post("/api/chat", json=request)
        assert reply.is_success, reply.text
        return reply.json()

    def prompt(self, model, messages):
        reply = self.chat(model, messages, _debug_render_only=True)
        return reply["_debug_info"]["rendered_template"]

    def answer(self, model, messages, most_tokens=_MOST_TOKENS):
        """Only the length is limited, so that a model that never stops fails and does not hang."""
        reply = self.chat(model, messages, options={"num_predict": most_tokens})
        return Answer(reply["message"]["content"], reply["done_reason"], reply["prompt_eval_count"])


@contextmanager
def ollama(home):
    port = _free_port()
    environment = os.environ | {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"{_HOST}:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    with _serving([program("ollama"), "serve"], port, "/api/version", environment) as client:
        yield Ollama(environment, client)


def llama_server(file):
    port = _free_port()
    command = [program("llama-server"), "--model", file, "--host", _HOST, "--port", port]
    return _serving(command, port, "/health")


def mlx_lm_server(folder):
    port = _free_port()
    with_our_blas = "import mlxtune, mlx_lm.server; mlx_lm.server.main()"
    flags = "--model", folder, "--host", _HOST, "--port", port
    return _serving([sys.executable, "-c", with_our_blas, *flags], port, "/health")


def ask_through_openai(server, messages):
    client = openai.OpenAI(
        base_url=str(server.base_url.join("/v1")), api_key="none", http_client=server
    )
    reply = client.chat.completions.create(
        model="default_model", messages=messages, max_tokens=_MOST_TOKENS
    )
    choice = reply.choices[0]
    return Answer(choice.message.content, choice.finish_reason, reply.usage.prompt_tokens)


def _free_port():
    with socket.create_server((_HOST, 0)) as free:
        return free.getsockname()[1]


@contextmanager
def _serving(command, port, health, environment=None):
    """Yield a client once the server answers at the path `health`."""
    with (
        tempfile.TemporaryFile() as log,
        httpx.Client(base_url=f"http://{_HOST}:{port}", trust_env=False, timeout=300) as client,
        subprocess.Popen(
            list(map(str, command)), env=environment, stdout=log, stderr=log
        ) as server,
    ):
        try:
            deadline = time.monotonic() + _LONGEST_START_SECONDS
            while not _is_ready(client, health):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"No server started: {log.read().decode()[-2000:]}")
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()


def _is_ready(client, health):
    try:
        return client.get(health).is_success
    except httpx.TransportError:
        return False
