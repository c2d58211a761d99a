"""Chats in which every text is a word that names its message, and says whose it is."""

import re

# As in Own2x0: whose word it is, the index of its message, and its number within that message.
WORD = re.compile(r"(Own|Other|Thought)(\d+)x(\d+)")

# A message is described by its role, and then by words for what is special about it.
SILENT_CALL = "assistant silent call"
TWO_CALLS = "assistant silent call call"
SHAPES = [
    ["user", "assistant"],
    ["system", "user", "assistant", "user", "assistant", "user", "assistant"],
    ["user spaces", "assistant spaces", "user spaces", "assistant spaces"],
    ["user", "assistant think", "user", "assistant think"],
    ["user", "assistant field", "user", "assistant field"],
    ["user", SILENT_CALL],
    ["system", "user", SILENT_CALL, "tool", "assistant", "user", "assistant"],
    ["user", "assistant call", "tool", "assistant"],
    ["user", "assistant", "user", TWO_CALLS, "tool", "tool", SILENT_CALL, "tool", "assistant"],
]
TOOL = {
    "name": "look",
    "description": "Other99x0",
    "parameters": {
        "type": "object",
        "properties": {"place": {"type": "string", "description": "Where"}},
        "required": ["place"],
    },
}


def message_of(index, shape):
    role, *traits = shape.split()
    owner = "Own" if role == "assistant" else "Other"
    stem = f"{owner}{index}x"
    content = "" if "silent" in traits else f"{stem}0 and {stem}1"
    if "think" in traits:
        content = f"<think>\nThought{index}x0\n</think>\n\n{content}"
    if "spaces" in traits:
        content = f" {content}\n"
    message = {"role": role, "content": content}
    if "field" in traits:
        message["reasoning_content"] = f"Thought{index}x0"
    for number in range(traits.count("call")):
        function = {"name": "look", "arguments": {"place": f"{stem}{number + 2}"}}
        call = {"type": "function", "id": f"id{index:04d}{number:03d}", "function": function}
        message.setdefault("tool_calls", []).append(call)
    return message


def row_of(shapes):
    messages = [message_of(index, shape) for index, shape in enumerate(shapes)]
    call_ids = [call["id"] for message in messages for call in message.get("tool_calls", [])]
    results = [message for message in messages if message["role"] == "tool"]
    for result, call_id in zip(results, call_ids, strict=False):  # The last call may have none.
        result["tool_call_id"] = call_id
    tools = [{"type": "function", "function": TOOL}] if call_ids else None
    return {"messages": messages, "tools": tools}


def chats():
    return [row_of(shapes) for shapes in SHAPES]
