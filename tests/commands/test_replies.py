"""Reading replies: what real chat templates write has to come back as the message they got."""

import json
from pathlib import Path

import pytest
import trl.chat_template_utils
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.utils import load_tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import mlxtune
from mlxtune.generation.sample import Sample
from tests import scripted, tiny
from tests.commands.conftest import chat

TRLS = Path(trl.__file__).with_name("chat_templates")
TYPES = {"count": {"type": "integer"}, "code": {"type": "string"}}
SCHEMA = {"name": "order", "description": "Buy.", "parameters": {"properties": TYPES}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"type": "function", "function": {"name": "order", "arguments": {"count": 2, "code": "17"}}}
ENDS = ["</s>", "<|im_end|>", "<|return|>", "<|call|>", "<|eot|>", "<|eot_id|>", "<turn|>"]
ENDS += ["<|tool_response>"]


@pytest.fixture(scope="module")
def sample(one_block):
    """Its tokenizer has none of the tags as a token."""
    tokenizer = load_tokenizer(Path(one_block))

    def make(answer, prompt="Say.", is_cut=False):
        tokens = tokenizer.encode(answer, add_special_tokens=False)
        if not is_cut:
            tokens.append(tiny.EOS)
        return Sample(tokenizer.encode(prompt), tokens, tokenizer, [[tiny.EOS]])

    return make


def written(template, message):
    """The text of the message under a template, up to its end token, and the prompt before it."""
    options = {"tools": TOOLS, "bos_token": "", "eos_token": "</s>", "enable_thinking": True}
    options["chat_template"] = template.read_text("utf-8")
    request = [{"role": "user", "content": "Two, please."}]
    [prompt], _ = render_jinja_template([request], add_generation_prompt=True, **options)
    [whole], _ = render_jinja_template([[*request, {"role": "assistant"} | message]], **options)
    if not whole.startswith(prompt):  # Without a thought, a template may not open one.
        prompt = prompt.rpartition("<think>")[0]
    answer = whole.removeprefix(prompt)
    for end in ENDS:
        answer = answer.partition(end)[0]
    return answer, prompt


THINKERS = (
    "qwen3",
    "qwen3_6",
    "glm4_7",
    "gptoss",
    "diffusion_gemma",
    "mistral_large_4",
    "muse_glimmer",
)


@pytest.mark.parametrize("name", THINKERS)
def test_a_thought_is_told_from_the_answer_wherever_it_is_cut(sample, name):
    thought = {"reasoning_content": "Perhaps 18.", "thinking": "Perhaps 18."}
    answer, prompt = written(TRLS / f"{name}.jinja", thought | {"content": "Oslo"})
    whole = {"role": "assistant", "content": "Oslo", "reasoning_content": "Perhaps 18."}
    assert sample(answer, prompt).message == whole
    for end in range(answer.index("18"), answer.index("Oslo")):
        assert sample(answer[:end], prompt, is_cut=True).message["content"] == ""


@pytest.mark.parametrize(
    "template",
    [
        *(TRLS / f"{name}.jinja" for name in (*THINKERS, "llama3_1", "lfm2_v2", "minicpm5")),
        TRLS / "mistral_nemo.jinja",
        TRLS / "olmo3_instruct.jinja",
        Path("mlxtune/data/encode/chatml.jinja"),
        *sorted(Path("examples/function_calling").glob("*.jinja")),
    ],
    ids=lambda path: path.stem,
)
def test_a_call_comes_back_as_it_went_in(sample, template):
    call = CALL | {"id": "123456789"}
    found = sample(*written(template, {"content": "", "tool_calls": [call]})).as_message(TOOLS)
    if template.stem == "muse_glimmer":  # Its format has no types, and mlx-lm guesses them.
        found["tool_calls"][0]["function"]["arguments"]["code"] = "17"
    assert found == {"role": "assistant", "content": "", "tool_calls": [CALL]}


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<longcat_think>", "</longcat_think>"),
        ("<|think:start|>", "<|think:end|>"),
        ("<seed:think>", "</seed:think>"),
        ("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),
    ],
)
def test_other_tags_of_thoughts(sample, start, end):
    assert sample(f"{start}a{end}b").message == sample(f"a{end}b", f"Q{start}").message
    assert sample(f"{start}a{end}b").message["content"] == "b"
    assert sample(f"{start}a").message["content"] == sample("a", start).message["content"] == ""


@pytest.mark.parametrize(
    ("prompt", "answer", "content"),
    [
        ("Q", " as it is \n", " as it is \n"),
        ("Q", "Write a <think> tag.", "Write a <think> tag."),
        ("Reason in <think> tags.", "18", "18"),
        ("Reason in <think>\ntags.<|im_end|>\n<|im_start|>assistant\n", "18", "18"),
        ("Q<think>\n\n</think>\n\n", "18", "18"),
        ("Q<think>\nFirst,", " 18", ""),
        ("Q", "<think>a</think>18\n<think>or", ""),
        ("Q", "<think>a</think>1<s>8", "18"),
        ("<|start|>assistant<|channel|>analysis<|message|>", "18", ""),
        ("<|start|>assistant<|channel|>final<|message|>", "18", "18"),
        ("Q", "<|channel|>analysis<|message|>7<|channel|>final<|message|>18", "18"),
        ("Q", "<tool_call>not a call</tool_call>", "<tool_call>not a call</tool_call>"),
        ("Q", '{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}'),
    ],
)
def test_what_is_content(sample, prompt, answer, content):
    message = sample(answer, prompt).message
    assert (message["content"], "tool_calls" in message) == (content, False)


@pytest.mark.parametrize(
    "answer",
    [
        '[TOOL_CALLS]order[CALL_ID]a1B2c3D4e[ARGS]{"count": 2, "gift": [true, null]}',
        "<function_calls>order(count=2, gift=[true, None])</function_calls>",
    ],
)
def test_other_forms_of_a_call(sample, answer):
    [call] = sample(answer).reply(TOOLS).calls
    assert vars(call) == {"name": "order", "arguments": {"count": 2, "gift": [True, None]}}


@pytest.mark.parametrize(
    ("answer", "calls", "is_broken"),
    [
        ('<tool_call>{"name": "order", "arguments": {</tool_call>', 0, True),
        ('<tool_call>{"name": "order"}</tool_call><tool_call>{"name"', 1, True),
        ('<|python_tag|>{"name": "order", "parameters": {"count": two}}', 0, True),
        ('Now: {"name": "buy", "arguments": {"count": two}}', 0, True),
        ('<|channel|>commentary to=functions.order<|message|>{"count": ', 0, True),
        ("<function_calls>order(count=two())</function_calls>", 0, True),
        ('<tool_call>{"name": "order"}</tool_call>', 1, False),
        ("<think>I could write <tool_call>.</think>Two.", 0, False),
        ('{"name": "Ann", "age": 3}', 0, False),
    ],
)
def test_a_broken_call_is_told_from_a_plain_answer(sample, answer, calls, is_broken):
    reply = sample(answer).reply(TOOLS)
    assert (len(reply.calls), reply.has_broken_call) == (calls, is_broken)


def test_a_call_is_never_run(sample, tmp_path):
    code = f"__import__('os').mkdir({str(tmp_path / 'ran')!r})"
    for text in (
        f"<|tool_call_start|>[f(a={code})]<|tool_call_end|>",
        f"<tool_call>f<arg_key>a</arg_key><arg_value>{code}</arg_value></tool_call>",
    ):
        assert "mkdir" in sample(text).message["tool_calls"][0]["function"]["arguments"]["a"]
    assert "tool_calls" not in sample(f"<function_calls>f(a={code})</function_calls>").message
    assert not (tmp_path / "ran").exists()


PIECES = ["<think>", "</think>", "<|channel|>", "<|message|>", "<|end|>", " to=f", "final", "\n"]
PIECES += ["<tool_call>", "</tool_call>", "<|tool_call_start|>[f(a=", ")]<|tool_call_end|>", "{1}"]
PIECES += ["[TOOL_CALLS]", '{"name":', '"f"', ',"arguments":', "{", "}", "[", "]", "null", "b'a'"]
PIECES += ["[" * 2000, "9" * 5000]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=10), st.booleans())
def test_any_text_gives_a_message_that_is_json(sample, pieces, is_cut):
    message = sample("x" + "".join(pieces), is_cut=is_cut).as_message(TOOLS)
    assert json.loads(json.dumps(message)) == message


THINKING = ["<|channel|>analysis<|message|>", "Rome?", "<|end|><|start|>assistant"]
FINAL = ["<|channel|>final<|message|>", "Oslo"]


@pytest.fixture(scope="module")
def run_with_channels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    model = scripted.save(folder / "model", THINKING + FINAL, scripted.CHANNELS)
    rows = tiny.write_jsonl(folder / "rows.jsonl", [chat(f"{n}?", "Oslo") for n in range(4)])
    config = {"model": model, "data": rows, "adapter_path": str(folder / "run"), "iters": 1}
    mlxtune.train(config | {"batch_size": 1, "valid_fraction": 0.5}, quiet=True)
    return config["adapter_path"]


def test_eval_grades_the_answer_alone(cli, run_with_channels, tmp_path):
    out = cli("eval", run_with_channels, "--json")[1]
    assert json.loads(out)["results"][1]["metrics"] == {"exact": 1}
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [chat("?", "Rome")])
    cut = "--data", rows, "--max-tokens", 2, "--metric", "contains"
    _, out, said = cli("eval", run_with_channels, "--json", *cut)
    assert json.loads(out)["results"][1]["metrics"] == {"contains": 0}
    assert "An unfinished thought has no answer" in said


def test_chat_shows_and_remembers_the_answer_alone(cli, run_with_channels, tmp_path, monkeypatch):
    (tmp_path / "lines").write_text("Capital?\nAgain?\n")
    with (tmp_path / "lines").open() as lines:
        monkeypatch.setattr("sys.stdin", lines)
        assert cli("chat", run_with_channels) == (0, "Oslo\nOslo\n", "Rome?\n\nRome?\n\n")
    _, out, said = cli("chat", run_with_channels, "--prompt", "Capital?", "--max-tokens", 2)
    assert (out, "cut off before any answer" in said) == ("\n", True)


def test_a_reward_gets_the_message_that_trl_parses(config, tmp_path):
    def noting(completions, completion_texts):
        seen.append((completions[0], completion_texts[0]))
        return list(range(len(completions)))

    call = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
    pieces = ["<think>", "Two.", "</think>", call]
    seen = []
    config |= {"model": scripted.save(tmp_path / "model", pieces), "objective": "grpo"}
    config |= {"iters": 1, "num_generations": 2, "max_completion_length": 8, "val_batches": 0}
    rows = [row | {"tools": TOOLS} for row in tiny.prompts(2, as_messages=True)]
    mlxtune.train(config, train_data=rows, rewards=[noting], quiet=True)
    tokenizer = load_tokenizer(Path(config["model"]))._tokenizer
    tokenizer.chat_template = (TRLS / "qwen3.jinja").read_text("utf-8")
    trl.chat_template_utils.add_response_schema(tokenizer)
    theirs = trl.chat_template_utils.parse_response(
        tokenizer,
        tokenizer.encode("".join(pieces) + "<|im_end|>", add_special_tokens=False),
        prefix=tokenizer.encode("<|im_start|>assistant\n"),
    )
    assert theirs["tool_calls"] == [CALL]
    assert seen == [([theirs], "".join(pieces))]
