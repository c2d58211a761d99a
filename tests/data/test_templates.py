"""Templates that make the assistant's tokens hard to find, or that leave part of a row out."""

import json

import pytest

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.template import Template, read_template
from tests.data import marked, templates
from tests.data.templates import turns

FUNCTION = {"name": "tide", "arguments": {"port": "Brest"}}
SAID = json.dumps(FUNCTION)
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Sea", "parameters": PARAMETERS}}
    for name in ("tide", "wind")
]


def user(text, **more):
    return {"role": "user", "content": text} | more


def bot(text, **more):
    return {"role": "assistant", "content": text} | more


def call(text="", function=FUNCTION):
    return bot(text, tool_calls=[{"type": "function", "function": function}])


def result(text):
    return {"role": "tool", "content": text}


USES_A_TOOL = [user("Q"), call(), result("low"), bot("A"), user("R"), bot("B")]
TWO_ANSWERS = [user("Q"), bot("A"), user("R"), bot("B")]


@pytest.fixture
def show(tmp_path):
    """The row as text, with its notices as `show.said`."""

    def run(template, row, stops=(), **settings):
        encoder = marked.encoder(tmp_path, template, stops, **settings)
        found = marked.encode(encoder, row)
        assert all(notice.count("{rows}") == 1 for notice in found.notices)
        run.said = " ".join(found.notices)
        sides = [marked.shown(encoder, side) for side in (found, found.rejected) if side]
        return sides if found.rejected else sides[0]

    return run


def test_a_result_inside_the_models_turn_is_not_trained(show):
    chat = [user("Q"), call("Wait."), result("low"), bot("A")]
    assert show(templates.RESULT_INSIDE, chat, ["<|result|>"]) == (
        f"<|user|>Q</s><|bot|>⟦{SAID}<|result|>⟧low<|close|>⟦Wait.</s>A</s>⟧"
    )
    assert not show.said


def test_a_header_after_a_result_is_not_trained_though_the_prompt_lacks_it(show):
    template = templates.RESULT_INSIDE.replace("loop.previtem.role != 'tool'", "true")
    template += "{{ '<think>' if add_generation_prompt and messages[-1].role == 'tool' }}"
    assert "low<|close|><|bot|>⟦A</s>⟧" in show(template, USES_A_TOOL, ["<|result|>"])


def test_a_final_call_gets_the_stop_token_that_its_result_would_bring(show):
    assert show(templates.RESULT_INSIDE, [user("Q"), call()], ["<|result|>"]) == (
        f"<|user|>Q</s><|bot|>⟦{SAID}<|result|>⟧"
    )


@pytest.mark.parametrize("second", ["R", "Q"])
def test_tools_that_move_to_the_last_request_are_not_trained(show, second):
    chat, tools = [*USES_A_TOOL[:4], user(second), bot("B")], json.dumps(TOOLS)
    opening = tools if second == "Q" else ""  # The template cannot tell equal requests apart.
    assert show(templates.TOOLS_MOVE, {"messages": chat, "tools": TOOLS}) == (
        f"{opening}<|user|>Q<|bot|>⟦{SAID}</s>⟧<|result|>low<|bot|>⟦A</s>⟧"
        f"{tools}<|user|>{second}<|bot|>⟦B</s>⟧"
    )


def test_an_ending_of_two_tokens_is_trained_whole(show):
    assert show(templates.TWO_CLOSERS, TWO_ANSWERS) == (
        "<|user|>Q</s><|bot|>⟦<|open|>A<|close|></s>⟧<|user|>R</s><|bot|>⟦<|open|>B<|close|></s>⟧"
    )


def test_the_next_header_is_trained_only_if_generation_stops_there(show):
    assert show(templates.HEADERS_ONLY, USES_A_TOOL, ["<|user|>", "<|result|>"]) == (
        f"<|user|>Q<|bot|>⟦{SAID}<|result|>⟧low<|bot|>⟦A<|user|>⟧R<|bot|>⟦B</s>⟧"
    )
    assert not show.said
    assert show(templates.HEADERS_ONLY, TWO_ANSWERS) == (
        "<|user|>Q<|bot|>⟦A⟧<|user|>R<|bot|>⟦B</s>⟧"
    )
    assert "does not teach the model to stop" in show.said


def test_the_empty_turns_of_dropped_calls_are_not_trained(show):
    template = turns("{{ m.content }}").replace("in messages", "in messages if m.role != 'tool'")
    assert show(template, [user("Q"), call(), result("1"), call(), result("2"), bot("A")]) == (
        "<|open|>user\nQ</s>\n" + "<|open|>assistant\n</s>\n" * 2 + "<|open|>assistant\n⟦A</s>⟧\n"
    )


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("{{ m.content }} ({{ m.content | length }})", "changes when the messages are marked"),
        ("{{ m.content | replace('0~', '99~') }}", "changes when the messages are marked"),
        ("{{ m.content }}{{ loop.previtem.content if not loop.first }}", "an answer twice"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused(show, body, reason):
    with pytest.raises(RecordError, match=f"{reason}.*Set chat_template"):
        show(turns(body), TWO_ANSWERS)
    assert show(turns(body), TWO_ANSWERS, train_on="all").startswith("⟦<|open|>user\nQ")


def test_a_pair_trains_only_the_assistant_after_its_prompt(show):
    pair = {"prompt": TWO_ANSWERS[:3], "chosen": USES_A_TOOL[1:4], "rejected": [bot("No")]}
    start = "<|user|>Q<|bot|>A</s><|user|>R<|bot|>"
    assert show(templates.TOOLS_MOVE, pair, objective="dpo", train_on=None) == [
        f"{start}⟦{SAID}</s>⟧<|result|>low<|bot|>⟦A</s>⟧",
        f"{start}⟦No</s>⟧",
    ]


@pytest.mark.parametrize(
    ("train_on", "unwanted", "expected"),
    [
        ("all", 1, "⟦<|user|>Q<|bot|>⟧A</s>⟦<|user|>R<|bot|>B</s>⟧"),
        ("all", 2, "⟦<|user|>Q<|bot|>A</s><|user|>⟧R⟦<|bot|>B</s>⟧"),
        ("last", 1, "<|user|>Q<|bot|>A</s><|user|>R<|bot|>⟦B</s>⟧"),
        ("last", 3, "<|user|>Q<|bot|>A</s><|user|>R<|bot|>B</s>"),
        ("assistant", 3, "<|user|>Q<|bot|>⟦A</s>⟧<|user|>R<|bot|>B</s>"),
    ],
)
def test_a_weight_of_0_holds_under_every_train_on(show, train_on, unwanted, expected):
    chat = [m | {"weight": 0} if n == unwanted else m for n, m in enumerate(TWO_ANSWERS)]
    assert show(templates.TOOLS_MOVE, chat, train_on=train_on) == expected


def test_renders_do_not_grow_with_the_square_of_a_chat(tmp_path, monkeypatch):
    rendered, render = [], Template.render

    def counting(self, chat, *rest, **named):
        rendered.append(len(chat))
        return render(self, chat, *rest, **named)

    monkeypatch.setattr(Template, "render", counting)
    work = []
    for rounds in (10, 100):
        chat = []
        for n in range(rounds):
            function = FUNCTION | {"arguments": {"n": n}}
            chat += [user(f"Q{n}"), call("", function), result(f"{n}"), bot(f"A{n}")]
        encoder = marked.encoder(tmp_path, turns(), max_seq_length=100_000)
        rendered.clear()
        assert marked.shown(encoder, marked.encode(encoder, chat)).count("⟦") == 2 * rounds
        work.append(sum(rendered))
    assert work[1] <= 10 * work[0]


SWITCH = turns(start="{{ 'Think. ' if enable_thinking }}{{ tone }}")


def test_a_rows_variables_overlay_the_configs(show):
    settings = {"chat_template_kwargs": {"enable_thinking": False, "tone": "Calm. "}}
    assert show(SWITCH, TWO_ANSWERS, **settings).startswith("Calm. <|open|>")
    row = {"messages": TWO_ANSWERS, "chat_template_kwargs": {"enable_thinking": True}}
    assert show(SWITCH, row, **settings).startswith("Think. Calm. <|open|>")
    assert not show.said


def test_naming_the_models_own_template_changes_nothing(show, tmp_path):
    (tmp_path / "same.jinja").write_text(SWITCH)
    own = show(SWITCH, TWO_ANSWERS)
    assert own.startswith("Think. ")
    assert show(SWITCH, TWO_ANSWERS, chat_template=str(tmp_path / "same.jinja")) == own


def test_variables_reach_the_generation_prompt(show):
    empty = "<think></think>"
    body = "{{ '" + empty + "' if m.role == 'assistant' }}{{ m.content }}"
    template = turns(body, prompt="{{ '" + empty + "' if not enable_thinking }}")
    assert f"⟦{empty}A" in show(template, TWO_ANSWERS)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert f"{empty}⟦A" in show(template, TWO_ANSWERS, **off)


def test_a_variable_that_is_not_read_is_named(show):
    show(SWITCH, TWO_ANSWERS, chat_template_kwargs={"enable_thinkng": False})
    assert "does not read enable_thinkng" in show.said
    with pytest.raises(RecordError, match="has tokenize, which is an option"):
        show(SWITCH, {"messages": TWO_ANSWERS, "chat_template_kwargs": {"tokenize": True}})


@pytest.mark.parametrize("empty", ["", "</think>", "<think></think>"])
@pytest.mark.parametrize(
    ("answer", "thought"),
    [
        (bot("<think>Hm.</think>B"), "Hm.</think>"),
        (bot("Hm.</think>B"), "Hm.</think>"),
        (bot("B", reasoning_content="Hm."), "\nHm.\n</think>\n\n"),
        (bot("B", thinking="Hm."), "\nHm.\n</think>\n\n"),
    ],
)
def test_reasoning_that_the_template_strips_is_trained(show, answer, thought, empty):
    body = "{{ '" + empty + "' if m.role == 'assistant' }}{{ m.content.split('</think>')[-1] }}"
    found = show(turns(body, prompt="<think>"), [user("Q"), answer])
    assert found == f"<|open|>user\nQ</s>\n<|open|>assistant\n<think>⟦{thought}B</s>⟧\n"
    assert "It was put back" in show.said
    assert "leaves out" not in show.said


_NAMES = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}"
_FIRST_CALL = "{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
_TWO_CALLS = bot("", tool_calls=call()["tool_calls"] * 2)


@pytest.mark.parametrize(
    ("template", "chat", "lost"),
    [
        (turns("{{ m.content if m.role != 'tool' }}" + _FIRST_CALL), USES_A_TOOL, "tool messages"),
        (turns("{{ m.content.split(';')[0] }}"), [user("Q;R"), bot("A")], "user messages"),
        (turns("{{ m.content | replace('very', '') }}"), [user("Q"), bot("a very b")], "assistant"),
        (turns("{{ m.content }}" + _FIRST_CALL), [user("Q"), _TWO_CALLS], "the tool calls"),
        (turns("{{ m.content }}" + _NAMES), USES_A_TOOL, "the arguments"),
        (
            turns("{{ m.content if not m.tool_calls }}" + _FIRST_CALL),
            [user("Q"), call("A")],
            "texts",
        ),
        (turns(start="{{ tools[0] | tojson if tools }}"), TWO_ANSWERS, "the tools"),
        (turns(), [user("Q", name="Ann"), bot("A")], "the field name of user"),
        (turns(), [user("Q"), bot("A", thinking="Hm."), *TWO_ANSWERS], "the reasoning of earlier"),
    ],
)
@pytest.mark.parametrize("train_on", ["all", "assistant"])
def test_what_a_template_drops_is_named(show, template, chat, lost, train_on):
    show(template, {"messages": chat, "tools": TOOLS}, train_on=train_on)
    assert show.said.count("leaves out") == 1
    assert f"leaves out {lost}" in show.said


def test_chatml_drops_no_reasoning(show):
    chat = [user("Q"), bot("A", reasoning_content="Hm."), *USES_A_TOOL]
    found = show(read_template("chatml"), {"messages": chat, "tools": TOOLS}, ["<|im_end|>"])
    assert "⟦<think>\nHm.\n</think>\n\nA<|im_end|>⟧" in found
    assert not show.said


@pytest.mark.parametrize("joined", ["c.function.name + ' ' +", "c.function.name ~ ' ' ~"])
def test_a_template_that_wants_arguments_as_a_string_gets_json(show, joined):
    body = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ JOINED c.function.arguments }}"
    template = turns(body.replace("JOINED", joined) + "{% endfor %}")
    assert '⟦tide {"port": "Brest"}</s>⟧' in show(template, USES_A_TOOL)
    assert not show.said


def test_a_template_that_wants_a_list_of_parts_gets_one(show):
    assert "text" not in show(turns("{{ m.content[:3] }}"), TWO_ANSWERS, train_on="all")
    template = turns("{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert show(template, TWO_ANSWERS) == show(turns(), TWO_ANSWERS)


@pytest.mark.parametrize("end", ["</s>\n", "<|close|>", "<|close|>\n"])
def test_a_text_that_has_ended_gets_no_second_end(show, end):
    assert show(turns(), {"text": f"Hi{end}"}, ["<|close|>"]) == f"⟦Hi{end}⟧"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (bot("a</s>b"), "a</s>b"),
        (
            call("", {"name": "f", "arguments": {"x": "</s>"}}),
            '{"name": "f", "arguments": {"x": "</s>"}}',
        ),
    ],
)
def test_a_control_token_in_a_message_is_named_and_ends_nothing(show, answer, expected):
    assert f"\n⟦{expected}</s>⟧\n" in show(turns(), [user("Q"), answer, user("R")])
    assert "The control token </s> is spelled" in show.said
