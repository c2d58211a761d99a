"""How many public chat templates get exactly the assistant's tokens trained."""

import importlib.util
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.data.template_chats import chats
from benchmarks.data.template_oracle import EncodedChat
from benchmarks.support import targets
from mlxtune.config import Config, Features
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.model.files import ModelFiles
from mlxtune.objectives import objective_of

TAG = re.compile(r"<[|｜][^<>\s'\"]+>|</?[a-z_:]+\|?>|\[/?[A-Z_]{3,}\]|\[\|\w+\|\]")  # noqa: RUF001
# A template does not say where its model stops, so each gets those of these that it spells.
STOPS = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|END_OF_TURN_TOKEN|>",
    "<|return|>",
    "<|call|>",
    "<|endoftext|>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "<|assistant_end|>",
    "<|tools_suffix|>",
    "[|endofturn|]",
    "<|content_model_end_sampling|>",
    "<end_of_utterance>",
    "<|message_sep|>",
    "<seed:eos>",
    "</assistant>",
    "<sep>",
    "<|end_of_text|>",
    "<|eom|>",
]


def encoder_for(source, folder):
    """Make an encoder whose tokenizer has a token for each byte and each tag of the template."""
    tags = sorted(set(TAG.findall(source)) - {"<s>", "</s>"})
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


def judge(path):
    """Return the verdict on a template, its reasons, and the number of chats that are right."""
    with tempfile.TemporaryDirectory() as scratch:
        encoder = encoder_for(path.read_text("utf-8"), Path(scratch))
    faults, refused_by_us, rejected_by_template = [], [], []
    right = 0
    for row in chats():
        try:
            encoded = encoder(row, Features())
        except RecordError as error:
            if "rejects this row" in str(error):
                rejected_by_template.append(str(error))
            else:
                refused_by_us.append(str(error))
            continue
        faults_of_row = list(EncodedChat(row, encoded, encoder.tokenizer).faults())
        faults += faults_of_row
        if not faults_of_row:
            right += 1
    if faults:
        return "wrong", faults, right
    if refused_by_us or not right:
        return "refused", refused_by_us or rejected_by_template, right
    return "right", [], right


def check_folder(folder):
    paths = sorted(folder.glob("*.jinja"))
    if not paths:
        sys.exit(f"There is no .jinja file in {folder}. Name a folder of chat templates.")
    print(folder)
    verdicts = Counter()
    right_chats = 0
    for path in paths:
        verdict, reasons, right = judge(path)
        verdicts[verdict] += 1
        right_chats += right
        if reasons:
            targets.note(f"{path.stem} is {verdict}: {reasons[0]}")
    targets.figure("templates that are right", verdicts["right"])
    targets.figure("templates that are refused with a reason", verdicts["refused"])
    targets.figure(f"chats that are right, of {len(paths) * len(chats())}", right_chats)
    targets.at_most("templates that are wrong", verdicts["wrong"], 0)


def main(_scratch, *folders):
    """Check each folder of Jinja files. The default is the one that TRL installs."""
    if not folders:
        folders = [Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")]
    for folder in folders:
        check_folder(Path(folder))
