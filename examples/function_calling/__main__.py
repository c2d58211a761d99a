"""The quick start: one request, answered before and after a fine-tune."""

from pathlib import Path

import yaml

import mlxtune
from examples.function_calling.ask import answers, held_out

CONFIG = Path("configs/quickstart.yaml")

config = yaml.safe_load(CONFIG.read_bytes())
chat = held_out()[0]
[(before, _)] = answers(config, [chat])
result = mlxtune.train(CONFIG)
[(after, _)] = answers(config, [chat], str(result.adapter_path))

print(f"\nRequest: {chat['messages'][0]['content']}")
print(f"Before:  {before!r}")
print(f"After:   {after!r}")
