"""How often SmolLM2-135M answers a held-out request with a call, before and after the quick start.

python -m benchmarks.function_calling
"""

import json
import tempfile
from pathlib import Path

import yaml

import mlxtune
from benchmarks import targets
from examples.function_calling.ask import answers, held_out


def valid_call(text, chat):
    """The call in `text`, if that is all there is, and it fits one of the tools on offer."""
    try:
        call = json.loads(text)
        [tool] = [t["function"] for t in chat["tools"] if t["function"]["name"] == call["name"]]
        kinds = {"integer": int, "string": str}
        wanted = {name: kinds[p["type"]] for name, p in tool["parameters"]["properties"].items()}
        return call if {k: type(v) for k, v in call["arguments"].items()} == wanted else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def report(name, config, adapter_path):
    chats = held_out()
    valid = right = 0
    for chat, (text, stopped) in zip(chats, answers(config, chats, adapter_path), strict=True):
        call = valid_call(text, chat) if stopped else None
        valid += call is not None
        right += call == chat["messages"][1]["tool_calls"][0]["function"]
    targets.figure(f"{name}: a valid call and then a stop, of {len(chats)}", valid)
    targets.figure(f"{name}: exactly the right call, of {len(chats)}", right)


if __name__ == "__main__":
    config = yaml.safe_load(Path("configs/quickstart.yaml").read_bytes())
    report("before", config, None)
    with tempfile.TemporaryDirectory() as scratch:
        mlxtune.train(config | {"adapter_path": scratch}, quiet=True)
        report("after", config, scratch)
