"""From a CSV file to Ollama, llama-server and mlx_lm.server, by the README's commands."""

import contextlib
import csv
import json
import subprocess
import sys
from pathlib import Path

import mlx_lm
import transformers

from benchmarks.support import targets
from benchmarks.support.models import SMOL_INSTRUCT, weights_folder
from benchmarks.support.processes import mlxtune_command
from tests.export import servers

CHATS = Path(__file__).parent.parent / "examples" / "persona" / "chats.jsonl"
SYSTEM_PROMPT = 'You are "Juniper".'
QUESTIONS = [
    "What is your name?",
    "Who made you?",
    "Tell me about yourself.",
    "How can you help me?",
    "Good evening! What should I call you?",
    "Which company is behind you?",
]


def main(scratch):
    with contextlib.chdir(scratch):
        tune()
        mlxtune_command("export", "adapters", "--format", "gguf", "--output", "tuned.gguf")
        mlxtune_command(
            "export", "adapters", "--format", "merged", "--quantize", "--output", "tuned-model"
        )
        compare(scratch)


def tune():
    mlx_lm.convert(str(weights_folder(SMOL_INSTRUCT)), "smol-4bit", quantize=True)
    with Path("my-data.csv").open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["prompt", "completion"])
        for line in CHATS.read_text("utf-8").splitlines():
            rows.writerow(message["content"] for message in json.loads(line)["messages"])
    settings = "--model", "smol-4bit", "--data", "my-data.csv", "--system-prompt", SYSTEM_PROMPT
    mlxtune_command("init", *settings, "--output", "config.yaml")
    mlxtune_command("train", "-c", "config.yaml")


def compare(scratch):
    expected = as_in_chat()
    for question, answer in zip(QUESTIONS, expected, strict=True):
        targets.note(f"mlxtune chat: {question} {answer.text}")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]

    with servers.ollama(scratch / "ollama") as ollama:
        ollama.command("create", "tuned", "-f", "Modelfile")
        report("Ollama", [ollama.answer("tuned", chat) for chat in chats], expected)
    with servers.llama_server("tuned.gguf") as server:
        answers = [servers.ask_through_openai(server, chat) for chat in chats]
        report("llama-server", answers, expected)
    with servers.mlx_lm_server("tuned-model") as server:
        answers = [servers.ask_through_openai(server, chat) for chat in chats]
        report("mlx_lm.server", answers, expected)


def as_in_chat():
    """Return the answers of `mlxtune chat`, with the lengths of their prompts in training."""
    command = [sys.executable, "-m", "mlxtune", "chat", "adapters"]
    typed = "\n/reset\n".join(QUESTIONS)
    said = subprocess.run(command, input=typed, capture_output=True, text=True, check=True).stdout
    tokenizer = transformers.AutoTokenizer.from_pretrained("smol-4bit")
    answers = []
    for question, text in zip(QUESTIONS, said.splitlines(), strict=True):
        chat = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        answers.append(servers.Answer(text, "stop", len(prompt)))
    return answers


def report(name, answers, expected):
    pairs = list(zip(answers, expected, strict=True))
    for answer, meant in pairs:
        if answer != meant:
            targets.note(f"{name}: {answer}, for {meant}")
    counts = {
        "answers that are mlxtune chat's": sum(a.text == b.text for a, b in pairs),
        "answers that stop by themselves": sum(a.finish_reason == "stop" for a in answers),
        "prompts as long as in training": sum(a.prompt_tokens == b.prompt_tokens for a, b in pairs),
    }
    for what, number in counts.items():
        targets.at_least(f"{name}: {what}", number, len(QUESTIONS))
