"""How many public chat templates get exactly the assistant's tokens trained.

python -m benchmarks.templates [FOLDER ...]

Each folder holds Jinja files. The default is the one that TRL installs.
"""

import importlib.util
import itertools
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks import targets
from mlxtune.config import Config, Features
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.model.files import ModelFiles
from mlxtune.objectives import objective_of

TAG = re.compile(r"<[|｜][^<>\s'\"]+>|</?[a-z_:]+\|?>|\[/?[A-Z_]{3,}\]|\[\|\w+\|\]")  # noqa: RUF001
# A template does not say where its model stops, so each gets those of these that it spells.
STOPS = [
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>", "<turn|>"),
    *("<|tool_response>", "<|END_OF_TURN_TOKEN|>", "<|return|>", "<|call|>", "<|endoftext|>"),
    *("<｜end▁of▁sentence｜>", "<|assistant_end|>", "<|tools_suffix|>", "[|endofturn|]"),  # noqa: RUF001
    *("<|content_model_end_sampling|>", "<end_of_utterance>", "<|message_sep|>", "<seed:eos>"),
    *("</assistant>", "<sep>", "<|end_of_text|>", "<|eom|>"),
]
WORD = re.compile(r"(Own|Other|Thought)(\d+)x(\d+)")


def chats():
    """Rows in which every text is a word that names its message, and says whose it is."""

    def row(*shapes):
        messages, waiting = [], []
        for n, shape in enumerate(shapes):
            role, _, extra = shape.partition(" ")
            word = f"{'Own' if role == 'assistant' else 'Other'}{n}x"
            message = {"role": role, "content": "" if "silent" in extra else f"{word}0 and {word}1"}
            if "think" in extra:
                message["content"] = f"<think>\nThought{n}x0\n</think>\n\n{message['content']}"
            if "field" in extra:
                message["reasoning_content"] = f"Thought{n}x0"
            if "spaces" in extra:
                message["content"] = f" {message['content']}\n"
            for k in range(extra.count("call")):
                function = {"name": "look", "arguments": {"place": f"{word}{k + 2}"}}
                waiting.append(f"id{n:04d}{k:03d}")
                call = {"type": "function", "id": waiting[-1], "function": function}
                message.setdefault("tool_calls", []).append(call)
            if role == "tool":
                message["tool_call_id"] = waiting.pop(0)
            messages.append(message)
        place = {"type": "string", "description": "Where"}
        parameters = {"type": "object", "properties": {"place": place}, "required": ["place"]}
        tool = {"name": "look", "description": "Other99x0", "parameters": parameters}
        has_calls = any("call" in shape for shape in shapes)
        tools = [{"type": "function", "function": tool}] if has_calls else None
        return {"messages": messages, "tools": tools}

    user, answer, call, result = "user", "assistant", "assistant silent call", "tool"
    yield row(user, answer)
    yield row("system", user, answer, user, answer, user, answer)
    yield row("user spaces", "assistant spaces", "user spaces", "assistant spaces")
    yield row(user, "assistant think", user, "assistant think")
    yield row(user, "assistant field", user, "assistant field")
    yield row(user, call)
    yield row("system", user, call, result, answer, user, answer)
    yield row(user, "assistant call", result, answer)
    yield row(user, answer, user, f"{call} call", result, result, call, result, answer)


def encoder_for(source, folder):
    """With a tokenizer that has a token for each byte, and one for each tag in the template."""
    tags = sorted({*TAG.findall(source)} - {"<s>", "</s>"})
    stops = ["</s>", *(stop for stop in STOPS if stop in tags)]
    if "<|observation|>" in tags:  # GLM stops at the next header.
        stops += ["<|user|>", "<|observation|>"]
    if "<|end|>" in tags and "<|return|>" not in tags:  # gpt-oss carries on after it.
        stops.append("<|end|>")
    pieces = ["<s>", "</s>", *tags, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(["<s>", "</s>", *tags])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": source}
    settings |= {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    model = {"model_type": "llama", "eos_token_id": [pieces.index(stop) for stop in stops]}
    (folder / "config.json").write_text(json.dumps(model))
    config = Config(model=str(folder), train_on="assistant", max_seq_length=100_000)
    return Encoder(config, ModelFiles(str(folder), folder, model, False), objective_of(config))


def shared(a, b):
    return len([*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))])


def prompt_after(tokenizer, row, index, word):
    """When message `index` is asked for: the tokens that close `word`, and those then added."""
    chat = row["messages"][:index]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
    for shape in (chat, parts):
        try:
            texts = [
                tokenizer.apply_chat_template(
                    shape, tools=row["tools"], add_generation_prompt=asks, tokenize=False
                )
                for asks in (False, True)
            ]
        except Exception:
            continue
        if word in texts[1]:
            plain, prompt = (
                tokenizer.encode(text.rpartition(word)[2], add_special_tokens=False)
                for text in texts
            )
            return prompt[: shared(plain, prompt)], prompt[shared(plain, prompt) :]
    return [], []


def given(closing, added, header, gap):
    """How many tokens of the gap before an answer are the prompt's, or the usual header."""
    if shared(closing, gap) < len(closing):  # The last message closes in its own way.
        length, place = max((shared(added, gap[n:]), n) for n in range(len(gap)))
        return place + length
    rest = gap[len(closing) :]
    return len(closing) + (shared(added, rest) or shared(header, rest))


def faults(row, found, tokenizer):
    """What differs from a model that is prompted for each answer, and writes until it stops."""
    tokens, trained = found.tokens.tolist(), found.trained.tolist()
    pieces = [tokenizer.decode([token]) for token in tokens]
    text, owner = "".join(pieces), [n for n, piece in enumerate(pieces) for _ in piece]
    words = [(w, owner[w.start()], owner[w.end() - 1] + 1) for w in WORD.finditer(text)]
    for word in {w[0] for w in WORD.finditer(json.dumps(row))} - {w[0] for w, _, _ in words}:
        if not any("leaves out" in notice for notice in found.notices):
            yield f"{word} vanishes without a notice"
    for word, start, end in words:
        if set(trained[start:end]) != {word[1] != "Other"}:
            yield f"{word[0]} is {'' if word[1] == 'Other' else 'not '}trained"
    if words and any(trained[: words[0][1]]):
        yield "the text before the first message is trained"
    request = {"messages": [{"role": "user", "content": "Other0x0"}], "tools": row["tools"]}
    header = prompt_after(tokenizer, request, 1, "Other0x0")[1]
    for (word, _, end), (after, limit, _) in itertools.pairwise([*words, (None, len(tokens), 0)]):
        is_own, next_is_own = word[1] != "Other", bool(after) and after[1] != "Other"
        gap = trained[end:limit]
        is_one_answer = is_own and next_is_own and word[2] == after[2]
        headers = (n for n in range(end, limit) if tokens[n : n + len(header)] == header)
        first = next(headers, None)  # The model writes any other itself, to open a further part.
        if header and first and not is_one_answer and all(trained[first : first + len(header)]):
            yield f"a header after {word[0]} is trained"
        if is_one_answer:
            if not all(gap):
                yield f"there is a hole in the answer after {word[0]}"
        elif is_own:
            stops = [n for n in range(end, limit) if tokens[n] in tokenizer.eos_token_ids]
            if stops and not all(trained[end : stops[0] + 1]):
                yield f"the answer with {word[0]} is not trained through its stop token"
            if stops and not next_is_own and any(trained[stops[0] + 1 : limit]):
                yield f"the text after the stop token of {word[0]} is trained"
            is_said = found.remarks["no_stop"] or any("stops" in n for n in found.notices)
            if not stops and not is_said:
                yield f"the answer with {word[0]} has no stop token, and no notice says so"
        elif next_is_own:
            closing, added = prompt_after(tokenizer, row, int(after[2]), word[0])
            if added:
                start = given(closing, added, header, tokens[end:limit])
                if gap != [n >= start for n in range(len(gap))]:
                    yield f"the answer with {after[0]} does not start where its prompt ends"
            elif gap != sorted(gap):
                yield f"the header before {after[0]} is trained"
        elif any(gap):
            yield f"the text after {word[0]} is trained"


def judge(path):
    """The verdict on a template, with the reasons, and how many chats it was right on."""
    with tempfile.TemporaryDirectory() as scratch:
        encoder = encoder_for(path.read_text("utf-8"), Path(scratch))
    wrong, refused, rejected, right = [], [], [], 0
    for row in chats():
        try:
            found = encoder(row, Features())
        except RecordError as error:
            (rejected if "rejects this row" in str(error) else refused).append(str(error))
            continue
        wrong += (mistakes := [*faults(row, found, encoder.tokenizer)])
        right += not mistakes
    if wrong:
        return "wrong", wrong, right
    if refused or not right:
        return "refused", refused or rejected, right
    return "right", [], right


if __name__ == "__main__":
    trl = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    for folder in [*map(Path, sys.argv[1:])] or [trl]:
        if not (paths := sorted(folder.glob("*.jinja"))):
            sys.exit(f"There is no .jinja file in {folder}. Name a folder of chat templates.")
        print(folder)
        verdicts, right_chats = Counter(), 0
        for path in paths:
            verdict, reasons, right = judge(path)
            verdicts[verdict] += 1
            right_chats += right
            if reasons:
                print(f"       {path.stem} is {verdict}: {reasons[0]}", flush=True)
        targets.figure("templates that are right", verdicts["right"])
        targets.figure("templates that are refused with a reason", verdicts["refused"])
        targets.figure(f"chats that are right, of {len(paths) * len([*chats()])}", right_chats)
        targets.at_most("templates that are wrong", verdicts["wrong"], 0)
    targets.finish()
