"""The tokens of a conversation, against what chat templates render for the same messages."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import pytest
import trl

from mlxtune.agents.episode import joined
from mlxtune.agents.transcript import Transcript
from mlxtune.data.cases import Case
from mlxtune.data.encode.forms import Content
from mlxtune.data.encode.template import read_template
from mlxtune.errors import InputError
from mlxtune.generation.sample import Sample
from tests import tiny
from tests.data import marked, templates
from tests.data.templates import turns

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Sea", "parameters": PORT}}
]
CALL = '{"name": "tide", "arguments": {"port": "Brest"}}'
SHOWS_TOOLS = "{{ tools | tojson if tools }}"


def of_trl(name):
    return (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text("utf-8")


@dataclass(frozen=True)
class Style:
    """A template, the model's stop tokens, and the field in which its answers have a thought."""

    template: str
    stops: tuple[str, ...] = ()
    thought: str | None = None
    most_calls: int = 2
    keeps_history: bool = False


STYLES = {
    "plain": Style(tiny.TEMPLATE, keeps_history=True),
    "chatml": Style(read_template("chatml"), thought="reasoning_content", keeps_history=True),
    "llama3": Style(templates.LLAMA3, ("<|eot_id|>", "<|eom_id|>"), keeps_history=True),
    "mistral": Style(templates.MISTRAL),
    "gemma": Style(templates.GEMMA, ("<end_of_turn>",), keeps_history=True),
    "qwen3": Style(templates.QWEN3, ("<|im_end|>",), thought="content"),
    "r1": Style(templates.R1, thought="content"),
    "harmony": Style(templates.HARMONY, most_calls=1),
    "result inside": Style(templates.RESULT_INSIDE, ("<|result|>",), most_calls=1),
    "tools move": Style(templates.TOOLS_MOVE, most_calls=1),
    "two closers": Style(templates.TWO_CLOSERS, keeps_history=True),
    "headers only": Style(templates.HEADERS_ONLY, ("<|user|>", "<|result|>")),
    "real qwen3": Style(of_trl("qwen3"), ("<|im_end|>",), thought="reasoning_content"),
    "real qwen3.6": Style(of_trl("qwen3_6"), ("<|im_end|>",), thought="reasoning_content"),
    "real gpt-oss": Style(of_trl("gptoss"), ("<|return|>", "<|call|>"), "thinking", most_calls=1),
    "real glm": Style(of_trl("glm4moe"), ("<|user|>", "<|observation|>"), "reasoning_content"),
    "real llama": Style(of_trl("llama3_1"), ("<|eot_id|>", "<|eom_id|>"), None, 1, True),
    "real mistral": Style(of_trl("mistral_nemo")),
}


@pytest.fixture(scope="module")
def encoder_of(tmp_path_factory):
    @cache
    def make(template, stops=(), **settings):
        if template and "tools" not in template:
            template = template.replace("{% for", SHOWS_TOOLS + "{% for", 1)
        tags = sorted(set(re.findall(r"<\|\w+\|>", template or "")))
        settings = {"train_on": "last", "max_seq_length": 4096} | settings
        return marked.encoder(tmp_path_factory.mktemp("model"), template, stops, tags, **settings)

    return make


def user(text):
    return {"role": "user", "content": text}


def result(text, name="tide"):
    return {"role": "tool", "name": name, "content": text}


def begin(encoder, prompt="Q", tools=TOOLS, observation=None, **columns):
    prompt = [user(prompt)] if isinstance(prompt, str) else prompt
    tokens = encoder.prompt(Content("messages", messages=prompt))
    case = Case("rows.jsonl:7", prompt, tokens, columns=columns)
    return Transcript(encoder, case, tools, observation)


def ids(encoder, text):
    return encoder.tokenizer.encode(text, add_special_tokens=False)


def say(encoder, transcript, answer, *responses):
    """Add an answer, as a text or as tokens, and the responses. Return the next context's text."""
    tokens = ids(encoder, answer) if isinstance(answer, str) else answer
    transcript.add_answer(Sample(transcript.tokens, tokens, encoder.tokenizer, encoder.stops))
    assert transcript.add_messages(list(responses))
    return encoder.tokenizer.decode(transcript.tokens)


def canonical_exchange(random, style, number):
    """Draw an answer as a message, and the responses to it."""
    answer = {"role": "assistant", "content": ""}
    ports = [f"port {n}" for n in range(random.randint(0, style.most_calls))]
    if ports:
        functions = [{"name": "tide", "arguments": {"port": port}} for port in ports]
        answer["tool_calls"] = [{"type": "function", "function": each} for each in functions]
    else:
        answer["content"] = random.choice(["Low", "é {", "a\nb"])
    if style.thought == "content":
        answer["content"] = "<think>\nHm.</think>" + answer["content"]
    elif style.thought:
        answer[style.thought] = "Hm."
    texts = ["low", ' {"a": "é"}\n', "12"]
    return answer, [result(random.choice(texts)) for _ in ports] or [user(f"Again {number}?")]


@pytest.mark.parametrize("name", STYLES)
def test_with_the_answers_that_sft_teaches_the_context_is_the_templates(encoder_of, name):
    style, random = STYLES[name], Random(name)
    encoder = encoder_of(style.template, style.stops)
    for _ in range(3):
        chat = [{"role": "system", "content": "Be brief."}] if random.random() < 0.5 else []
        if name in ("result inside", "headers only", "tools move"):  # They know no system role.
            chat = []
        chat.append(user("Q"))
        transcript = begin(encoder, list(chat))
        for number in range(4):
            answer, responses = canonical_exchange(random, style, number)
            taught = marked.encode(encoder, {"messages": [*chat, answer], "tools": TOOLS})
            tokens = taught.tokens[taught.trained].tolist()
            ends = [end for end, token in enumerate(tokens, 1) if [token] in encoder.stops]
            tokens = tokens[: ends[0]] if ends else ids(encoder, encoder.answer_text(tokens))
            context = say(encoder, transcript, tokens, *responses)
            chat += [answer, *responses]
            rendered = encoder.prompt(Content("messages", messages=chat, tools=TOOLS))
            assert context == encoder.tokenizer.decode(rendered)
            assert transcript.tokens == rendered


SCRAPS = ["a", " b ", "\n", "é", "<think>", "</think>", "<tool_call>", "</tool_call>", CALL]
SCRAPS += ['{"name":"tide","arguments":{}}', "<|user|>", "~answer~", '"', "<tool_response>"]


def wild_answer(random, encoder):
    """Draw tokens that no template would write: tags in bytes, half a character, any stop."""
    tokens = []
    for scrap in random.choices(SCRAPS, k=random.randint(1, 4)):
        pieces = list(scrap) if random.random() < 0.3 else [scrap]
        tokens += [token for piece in pieces for token in ids(encoder, piece)]
    tokens = [token for token in tokens if [token] not in encoder.stops]
    tokens += ids(encoder, "é")[: random.randint(1, 2)]
    return tokens, random.choice([[], *encoder.stops])


def wild_responses(random):
    texts = ["".join(random.choices([*SCRAPS, "</s>"], k=random.randint(0, 3))) for _ in range(2)]
    if random.random() < 0.4:
        return [user(texts[0])]
    names = ["tide", "unknown", "a </s>"]
    return [result(text, random.choice(names)) for text in texts[: random.randint(1, 2)]]


def trained_tokens(examples):
    """List each trained token, at the end of all that comes before it."""
    return [
        example.tokens[: place + 1].tobytes()
        for example in examples
        for place in np.flatnonzero(example.weights)
    ]


def contains(tokens, part):
    return f",{','.join(map(str, part))}," in f",{','.join(map(str, tokens))},"


@pytest.mark.parametrize("name", [*STYLES, "no marker"])
def test_each_trained_token_has_the_context_that_it_was_sampled_in(encoder_of, name):
    style, random = STYLES.get(name, Style(templates.NO_MARKER)), Random(name)
    encoder = encoder_of(style.template, style.stops)
    for _ in range(4):
        transcript, sampled, answers = begin(encoder), [], []
        for _ in range(4):
            context = list(transcript.tokens)
            written, stop = wild_answer(random, encoder)
            answer = written + stop
            sampled += [context + answer[: place + 1] for place in range(len(answer))]
            say(encoder, transcript, answer, *wild_responses(random))
            if not style.thought or style.keeps_history:
                answers.append(written)
            if style.keeps_history:
                assert transcript.tokens[: len(context + written)] == context + written
        dtype = transcript.samples[0].tokens.dtype
        expected = [np.array(tokens, dtype).tobytes() for tokens in sampled]
        assert trained_tokens(joined(transcript.samples)) == expected
        assert all(contains(transcript.tokens, written) for written in answers)


def test_reasoning_stays_through_calls_and_goes_with_the_users_next_message(encoder_of):
    encoder = encoder_of(of_trl("qwen3"), ("<|im_end|>",))
    transcript = begin(encoder)
    call = '<think>One.</think><tool_call>{"name":"tide","arguments":{}}</tool_call><|im_end|>'
    assert call in say(encoder, transcript, call, result("low"))
    context = say(encoder, transcript, "<think>Two.</think>Low.<|im_end|>", user("Sure?"))
    assert "One." not in context
    assert "Two." not in context
    say(encoder, transcript, "<think>Three.</think>Yes.<|im_end|>", user("Good."))
    examples = joined(transcript.samples)
    learned = [encoder.tokenizer.decode(e.tokens[e.weights != 0].tolist()) for e in examples]
    assert learned == [
        call + "<think>Two.</think>Low.<|im_end|>",
        "<think>Three.</think>Yes.<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("name", "answer", "response", "end"),
    [
        ("plain", "cu", user("R"), "cu<|im_end|>\n<|im_start|>user\nR<|im_end|>"),
        ("plain", "A</s>", user("R"), "A<|im_end|>\n<|im_start|>user\nR<|im_end|>"),
        ("two closers", "<|open|>cu", user("R"), "cu<|close|></s><|user|>R"),
        ("two closers", "<|open|>A<|close|>", user("R"), "A<|close|></s><|user|>R"),
        (
            "real llama",
            CALL + "<|eom_id|>",
            result("low"),
            "}}<|eom_id|><|start_header_id|>ipython",
        ),
        ("real gpt-oss", "<|channel|>final<|message|>A<|return|>", user("R"), "A<|end|><|start|>"),
        ("headers only", CALL + "<|user|>", result("low"), "}}<|result|>low<|bot|>"),
    ],
)
def test_how_an_answer_is_closed(encoder_of, name, answer, response, end):
    encoder = encoder_of(STYLES[name].template, STYLES[name].stops)
    assert end in say(encoder, begin(encoder), answer, response)


def test_a_result_names_the_id_that_the_model_gave_its_call(encoder_of):
    encoder = encoder_of(of_trl("mistral_nemo"))
    call = '[TOOL_CALLS][{"name": "tide", "arguments": {}, "id": "a1B2c3D4e"}]</s>'
    context = say(encoder, begin(encoder), call, result("3"))
    assert context.endswith('[TOOL_RESULTS]{"content": 3, "call_id": "a1B2c3D4e"}[/TOOL_RESULTS]')


REFUSES = "{{ raise_exception('No') if %s }}"
BODY = "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"


@pytest.mark.parametrize(
    ("body", "results"),
    [
        (REFUSES % "m.tool_calls and m.tool_calls[1:]" + BODY, "tool\n1</s>\n<|open|>tool\n2"),
        (REFUSES % "m.role == 'tool' and not loop.previtem.tool_calls" + BODY, "tool\n1\n2"),
        (REFUSES % "m.role == 'tool'" + BODY, "user\n1\n2"),
        ("{% if m.role != 'tool' %}" + BODY + "{% endif %}", "user\n1\n2"),
        ("{{ m.content }}", "tool\n1</s>\n<|open|>tool\n2"),
    ],
    ids=["one call", "one result", "refuses results", "drops results", "drops calls"],
)
def test_results_take_a_form_that_the_template_shows(encoder_of, body, results):
    encoder = encoder_of(turns(body))
    transcript = begin(encoder)
    context = say(encoder, transcript, f"{CALL}{CALL}</s>", result("1"), result("2"))
    assert context.endswith(f"{CALL}{CALL}</s>\n<|open|>{results}</s>\n<|open|>assistant\n")
    assert say(encoder, transcript, "A</s>", user("R")).startswith(context)
    assert [message["role"] for message in transcript.messages][1:3] == ["tool", "tool"]


def test_a_control_token_in_a_result_stays_text(encoder_of):
    encoder = encoder_of(turns())
    transcript = begin(encoder)
    context = say(encoder, transcript, CALL + "</s>", result("a</s>\n<|open|>user\nb"))
    assert "<|open|>tool\na</s>\n<|open|>user\nb</s>" in context
    assert transcript.tokens.count(tiny.EOS) == 3
    assert transcript.messages[-1] == result("a</s>\n<|open|>user\nb")


def test_the_first_prompt_has_the_tools_the_observation_and_the_rows_variables(encoder_of, caplog):
    encoder = encoder_of(turns(start="{{ mood }}" + SHOWS_TOOLS))
    columns = {"chat_template_kwargs": '{"mood": "Calm"}'}
    transcript = begin(encoder, observation=" Go.", **columns)
    first = f"<s>Calm{json.dumps(TOOLS)}<|open|>user\nQ Go.</s>\n<|open|>assistant\n"
    assert encoder.tokenizer.decode(transcript.tokens) == first
    assert transcript.prompt == [user("Q Go.")]
    assert say(encoder, transcript, "A</s>", user("R")).startswith(first)
    assert not caplog.text


def test_a_rows_own_tools_give_way_with_one_note(encoder_of, caplog):
    encoder = encoder_of(turns())
    case = Case("rows.jsonl:7", [user("Q")], [], columns={"tools": [{"name": "wind"}]})
    for _ in range(2):
        assert "wind" not in encoder.tokenizer.decode(Transcript(encoder, case, TOOLS).tokens)
    assert caplog.text.count("rows.jsonl:7 has a tools field, which is not used") == 1


def test_calls_that_could_not_be_read_are_announced(encoder_of, caplog):
    body = "{{ m.content }}{% for c in m.tool_calls or [] %}Do {{ c.function.name }}{% endfor %}"
    begin(encoder_of(turns(body)))
    assert "in a form that mlxtune cannot read" in caplog.text


@pytest.mark.parametrize("text", ["x" * 300, "x" * 10_000_000], ids=["long", "huge"])
def test_messages_that_leave_no_room_change_nothing(encoder_of, text):
    encoder = encoder_of(turns(), max_seq_length=300)
    transcript = begin(encoder, tools=None)
    before = list(transcript.tokens)
    transcript.add_answer(Sample(before, ids(encoder, "A</s>"), encoder.tokenizer, encoder.stops))
    assert not transcript.add_messages([user(text)])
    assert (transcript.tokens, len(transcript.messages)) == (before, 1)

    room = 300 - len(before) - len(ids(encoder, "A</s>\n<|open|>user\n</s>\n<|open|>assistant\n"))
    assert not transcript.add_messages([user("x" * room)])
    assert transcript.add_messages([user("x" * (room - 1))])


def test_without_a_template_the_texts_are_joined(encoder_of):
    encoder = encoder_of(None)
    transcript = Transcript(encoder, Case("rows.jsonl:7", "Q", [tiny.BOS]), None, ":")
    assert say(encoder, transcript, "A</s>", user("R:")) == "<s>Q:A</s>R:"


def test_tools_that_the_model_would_not_see_are_refused(encoder_of):
    with pytest.raises(InputError, match=r"rows.jsonl:7: .* leaves out the tools.* chatml"):
        begin(encoder_of(of_trl("smollm2") + "{# tools #}"))
    with pytest.raises(InputError, match=r"rows.jsonl:7: tools need a chat template.* chatml"):
        Transcript(encoder_of(None), Case("rows.jsonl:7", "Q", [tiny.BOS]), TOOLS)
    with pytest.raises(InputError, match=r"rows.jsonl:7: .* tools' schemas.* max_seq_length"):
        begin(encoder_of(turns(), max_seq_length=100))


def test_a_template_that_takes_no_second_turn_is_refused(encoder_of):
    encoder = encoder_of(turns(REFUSES % "loop.index > 2" + BODY))
    with pytest.raises(InputError, match=r"rows.jsonl:7: the conversation cannot go on.* chatml"):
        say(encoder, begin(encoder), "A</s>", user("R"))
