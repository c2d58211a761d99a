"""Three ways to teach SmolLM2-360M-Instruct two of SQuAD's articles, at about equal arithmetic.

They are scored on SQuAD's own questions, which no run has seen. The score is the token F1 of an
answer's first sentence. So reciting a passage earns little, and the base model loses nothing for
talking on after it has answered.
"""

import math
import statistics
from pathlib import Path

import mlx_lm

import mlxtune
from benchmarks.support import flops, targets
from benchmarks.support.datasets import read_jsonl, squad
from benchmarks.support.models import save_smol
from benchmarks.support.processes import in_own_process, mlxtune_command, mlxtune_eval
from mlxtune.data.encode.teacher_context import with_context
from mlxtune.documents.folder import read_passages
from mlxtune.graders.token_f1 import token_f1
from mlxtune.questioning.sentences import sentences

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEACHERS_EPOCHS = 1  # About what its forward passes and its head cost, in epochs of SFT.
_SHARED_SETTINGS = {
    *("model", "num_layers", "lora_parameters"),
    *("learning_rate", "lr_schedule", "warmup_ratio", "max_grad_norm"),
}


def squad_rows():
    """Return SQuAD's questions, each with the passage whose sentence is most like it."""
    passages = list(read_passages(squad() / "documents"))
    passage_of = {text: passage for passage in passages for text in sentences(passage.text)}
    rows = read_jsonl(squad() / "questions.jsonl")
    for row in rows:
        having = [sentence for sentence in passage_of if row["answers"][0] in sentence]
        likest = max(having, key=lambda sentence: token_f1(row["question"], sentence))
        row["passage"] = passage_of[likest].with_title
    return rows


def first_sentences(_scratch, model, run, with_passage=False):
    """Have mlx-lm answer SQuAD's questions, and return the first sentence of each answer."""
    model, tokenizer = mlx_lm.load(model, adapter_path=run)
    prompts = []
    for row in squad_rows():
        chat = [{"role": "user", "content": row["question"]}]
        if with_passage:
            chat = with_context(chat, row["passage"])
        prompts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
    answers = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=64).texts
    return [next(iter(sentences(answer)), "") for answer in answers]


def score(name, answers):
    """Print a model's figures, and return its F1 for each question."""
    pairs = list(zip(answers, (row["answers"] for row in squad_rows()), strict=True))
    scores = [max(token_f1(answer, gold) for gold in golds) for answer, golds in pairs]
    having = sum(any(gold.lower() in answer.lower() for gold in golds) for answer, golds in pairs)
    length = statistics.mean(len(answer.split()) for answer in answers)
    targets.note(
        f"{name}: F1 {statistics.mean(scores):.3f}. {having} of {len(pairs)} answers contain"
        f" SQuAD's, and they have {length:.0f} words on average."
    )
    return scores


def margin(first, second):
    """Return the 95% margin of the mean difference between two models' scores."""
    differences = [one - other for one, other in zip(first, second, strict=True)]
    return 1.96 * statistics.stdev(differences) / math.sqrt(len(differences))


def train(_scratch, config):
    mlxtune.train(config, quiet=True)
    return flops.so_far()


def methods(model, questions):
    """Return the config of each method. The first is `init`'s, and the others are made from it."""
    sft = mlxtune.init(model=model, data=str(questions), quiet=True)
    sft = sft.model_dump(mode="json", exclude_unset=True)
    distilled = {"objective": "distill", "teacher": "self"}
    distilled["epochs"] = sft["epochs"] - TEACHERS_EPOCHS

    documents = squad() / "documents"
    tokenizer = mlx_lm.utils.load_tokenizer(model)
    texts = [message["content"] for row in read_jsonl(questions) for message in row["messages"]]
    row_tokens = sum(len(tokenizer.encode(text)) + 5 for text in texts)  # With the template's.
    text_tokens = sum(len(tokenizer.encode(each.with_title)) for each in read_passages(documents))
    raw = {key: value for key, value in sft.items() if key in _SHARED_SETTINGS}
    raw |= {
        "data": str(documents),
        "epochs": round(sft["epochs"] * row_tokens / text_tokens),
        "batch_size": 2,
    }
    return {"SFT": sft, "distillation": sft | distilled, "raw text": raw}


def main(scratch, questions=None):
    """`questions` may name a file that `mlxtune questions` has written for these articles."""
    model = save_smol(scratch / "model", MODEL)
    questions = Path(questions or scratch / "questions.jsonl")
    if not questions.exists():
        documents = squad() / "documents"
        mlxtune_command("questions", "--model", model, "--data", documents, "--output", questions)
    targets.figure("written questions", len(read_jsonl(questions)))
    base = score("base", in_own_process(first_sentences, model, None))
    reading = score("base with the passage", in_own_process(first_sentences, model, None, True))
    gap = statistics.mean(reading) - statistics.mean(base)

    flops.count_in_new_processes(scratch)
    scores = {}
    arithmetic = {}
    for name, config in methods(model, questions).items():
        run = str(scratch / name)
        arithmetic[name] = in_own_process(train, config | {"adapter_path": run})
        scores[name] = score(name, in_own_process(first_sentences, model, run))
        before, after = mlxtune_eval(run, "--max-tokens", 1)["results"]
        everyday = f"loss on everyday answers, from the base's {before['general_loss']:.2f}"
        targets.figure(everyday, after["general_loss"])
        closed = (statistics.mean(scores[name]) - statistics.mean(base)) / gap
        if name == "SFT":
            targets.at_least("SFT, the default: share of the gap closed", closed, 0.5)
            targets.figure("its margin", margin(scores[name], base) / gap)
        else:
            targets.figure(f"{name}: share of the gap closed", closed)
            targets.figure("the margin of SFT's lead", margin(scores["SFT"], scores[name]) / gap)
            targets.figure("arithmetic, over SFT's", arithmetic[name] / arithmetic["SFT"])
