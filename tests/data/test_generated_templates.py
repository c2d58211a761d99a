"""Generated templates and chats, against a renderer in Python that knows whose each part is."""

import json
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data import marked

TEXTS = st.sampled_from(["a", "b c", " d\n", "é {", "user", "assistant\n", "<b>", '"1"', "~9"])
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
HEADERS = [
    {"system": "<|open|>", "user": "<|user|>", "assistant": "<|bot|>", "tool": "<|result|>"},
    {role: f"<|open|>{role}\n" for role in ("system", "user", "assistant", "tool")},
    {"system": "", "user": "### Ask:\n", "assistant": "### Reply:\n", "tool": "### Result:\n"},
]


@dataclass
class Style:
    headers: dict
    opener: str  # The model writes this after its header.
    closer: str  # With none, the model stops at the next header.
    request_closer: str
    separator: str
    trims: bool
    tools_move: bool
    thought: str  # Only the generation prompt has this.

    @property
    def stops(self):
        return [] if self.closer else ["<|user|>", "<|result|>"]

    def jinja(self, drops=()):
        """`drops` names what is left out: roles, `calls`, `tools` or `name`."""
        values = {**vars(self), "drops": list(drops)}
        return "".join(f"{{% set {k} = {json.dumps(v)} %}}" for k, v in values.items()) + (
            "{% set at = namespace(n=0) %}{% for m in messages %}"
            "{% if tools_move and m.role == 'user' %}{% set at.n = loop.index0 %}{% endif %}"
            "{% endfor %}{% for m in messages %}"
            "{{ tools | tojson if tools and loop.index0 == at.n and 'tools' not in drops }}"
            "{% if m.role not in drops %}{% set own = m.role == 'assistant' %}"
            "{{ headers[m.role] }}{{ opener if own }}{{ m.name if 'name' not in drops }}"
            "{{ m.content | trim if trims else m.content }}"
            "{% for c in m.tool_calls or [] if 'calls' not in drops %}{{ c.function | tojson }}"
            "{% endfor %}{{ closer if own else request_closer }}{{ separator }}{% endif %}"
            "{% endfor %}{{ headers.assistant ~ thought if add_generation_prompt }}"
        )

    def expected(self, chat, tools):
        requests = [index for index, message in enumerate(chat) if message["role"] == "user"]
        tools_at = requests[-1] if self.tools_move else 0
        text = ""
        trains_next_header = False
        for index, message in enumerate(chat):
            if tools and index == tools_at:
                text += json.dumps(tools)
            text += self.headers[message["role"]]
            if trains_next_header:
                text += "⟧"
                trains_next_header = False
            said = message["content"].strip() if self.trims else message["content"]
            if message["role"] != "assistant":
                text += said + self.request_closer + self.separator
                continue
            said += "".join(json.dumps(call["function"]) for call in message.get("tool_calls", []))
            said = self.opener + said + self.closer
            if not self.closer and index == len(chat) - 1:
                said += "</s>"
            if message.get("weight") != 0:
                trains_next_header = not said.endswith("</s>")
                said = f"⟦{said}" if trains_next_header else f"⟦{said}⟧"
            text += said + self.separator
        return text


@st.composite
def styles(draw):
    closer = draw(st.sampled_from(["</s>", "<|close|></s>", "\n</s>", ""]))
    return Style(
        headers=draw(st.sampled_from(HEADERS)) if closer else HEADERS[0],
        opener=draw(st.sampled_from(["", " ", "<|im_start|>"])),
        closer=closer,
        request_closer=draw(st.sampled_from(["</s>", "<|im_end|>", "\n", ""])),
        separator=draw(st.sampled_from(["", "\n"])) if closer else "",
        trims=draw(st.booleans()),
        tools_move=bool(closer) and draw(st.booleans()),
        thought=draw(st.sampled_from(["", "<think>\n"])),
    )


@st.composite
def chats(draw):
    def message(role, **more):
        return {"role": role, "content": draw(TEXTS)} | more

    chat = [message("system")] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        chat.append(message("user"))
        for _ in range(draw(st.integers(0, 2))):
            numbers = range(draw(st.integers(1, 2)))
            functions = [{"name": "tide", "arguments": {"n": n} if n else {}} for n in numbers]
            calls = [{"type": "function", "function": function} for function in functions]
            silent = {"content": ""} if draw(st.booleans()) else {}
            chat.append(message("assistant", tool_calls=calls, **silent))
            chat += [message("tool") for _ in numbers]
        chat.append(message("assistant", weight=draw(st.sampled_from([1, 1, 0]))))
    return chat


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


@settings(max_examples=100)
@given(styles(), st.lists(chats(), min_size=1, max_size=3), st.sampled_from([None, TOOLS]))
def test_exactly_the_assistants_tokens_are_trained(folder, style, rows, tools):
    encoder = marked.encoder(folder, style.jinja(), style.stops, max_seq_length=10_000)
    for chat in rows:
        found = marked.encode(encoder, {"messages": chat, "tools": tools})
        assert marked.shown(encoder, found) == style.expected(chat, tools)
        assert not found.notices


WORDS = {
    "system": "leaves out system messages",
    "tool": "leaves out tool messages",
    "calls": "leaves out the tool calls",
    "tools": "leaves out the tools",
    "name": "leaves out the field name",
}


@settings(max_examples=60)
@given(styles(), chats(), st.sets(st.sampled_from(sorted(WORDS))), st.booleans(), st.booleans())
def test_a_part_is_announced_if_and_only_if_it_is_dropped(folder, style, chat, drops, tools, name):
    chat = [{k: v for k, v in m.items() if k != "weight"} for m in chat]
    if name:
        chat[-1]["name"] = "Ann"
    has = {m["role"] for m in chat} | {"calls" for m in chat if "tool_calls" in m}
    has |= {part for part, present in (("tools", tools), ("name", name)) if present}
    encoder = marked.encoder(folder, style.jinja(sorted(drops)), style.stops, train_on="all")
    found = marked.encode(encoder, {"messages": chat, "tools": TOOLS if tools else None})
    said = " ".join(found.notices)
    assert {part for part, words in WORDS.items() if words in said} == drops & has
    assert len(found.notices) == len(drops & has)
