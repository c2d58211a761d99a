"""`mlxtune questions`: its file is all that it remembers, and the user may edit that file."""

import json
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import unicodedata
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import pytest

import mlxtune
from mlxtune.output import progress_bar
from mlxtune.questioning import asking, job
from mlxtune.questioning.asking import QUESTIONS_PER_FACT, Written
from mlxtune.questioning.questions_file import QuestionsFile
from mlxtune.session.session import Session
from tests import scripted, tiny

NOTES = {
    "bees.md": "# Bees\n\nThe hive stands by the café.\n\n## Honey\n\nIt is harvested in July.\n",
    "boat.md": "# Boat\n\nThe boat is called Petrel.\n",
    "shed/key.txt": "The key hangs behind the rake.\n",
}
ADDED = {"messages": [{"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "Hi."}]}
OUTPUT, OUTDATED = Path("questions.jsonl"), Path("questions.jsonl.outdated")


def rows_in(path=OUTPUT):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def edit(name, old, new):
    path = Path("notes", name)
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in NOTES.items():
        Path("notes", name).parent.mkdir(parents=True, exist_ok=True)
        Path("notes", name).write_text(text, "utf-8")


@pytest.fixture
def run(cli, one_block):
    def questions(*flags, model=one_block, data="notes", output=OUTPUT):
        return cli("questions", "--model", model, "--data", data, "--output", output, *flags)

    return questions


class Author:
    """Writes in place of the tiny model, none of whose questions would pass the filters."""

    def __init__(self):
        self.asked = []
        self.before = lambda passage: None

    def __call__(self, _session, passage, per_fact):
        self.before(passage)
        self.asked.append(passage.text)
        self.per_fact = per_fact
        pairs = [(f"{word}: {passage.text}?", passage.text) for word in ("What", "Why", "How")]
        return Written(pairs)


@pytest.fixture
def author(monkeypatch):
    monkeypatch.setattr(job, "write_questions", Author())
    return job.write_questions


@pytest.fixture
def whole(run, author):
    """The bytes of a finished file."""
    assert run()[0] == 0
    author.asked.clear()
    return OUTPUT.read_bytes()


def test_a_model_asks_and_answers_and_its_file_trains(run, cli, tmp_path):
    # The seed decides whether it asks. Its likeliest reply, and so its answer, is the first.
    pieces = ["Petrel.", "What is the boat called?"]
    model = scripted.save(tmp_path / "model", pieces, chooses=True)
    code, out, _ = run("--per-fact", 8, model=model)
    assert code == 0
    question, answer = (
        {"role": "user", "content": pieces[1]},
        {"role": "assistant", "content": pieces[0]},
    )
    context = "Boat\n\nThe boat is called Petrel."
    assert rows_in() == [
        {"messages": [question, answer], "teacher_context": context, "source": "boat.md"}
    ]
    assert re.match(r"Kept 1 of \d\d questions about 4 passages.", out)
    assert 'No question was kept for 3 passages: bees.md ("The hive stands by the café.")' in out
    assert "not a question" in out
    assert "questions.jsonl has 1 question about 1 passage." in out
    assert sorted(path.name for path in Path().iterdir()) == ["model", "notes", "questions.jsonl"]
    assert shlex.split(out.partition("Then: ")[2]) == [
        *("mlxtune", "init", "--model", model, "--data", "questions.jsonl")
    ]
    training = ["--iters", 1, "--batch-size", 1, "--val-batches", 0]
    assert cli("lora", "--model", model, "--data", OUTPUT, *training)[0] == 0


def test_with_nothing_to_do_no_model_is_loaded_and_the_file_is_not_touched(run, whole):
    before = OUTPUT.stat()
    code, out, _ = run(model="/no/such/model")
    assert (code, OUTPUT.stat().st_mtime_ns) == (0, before.st_mtime_ns)
    assert "12 questions about 4 passages" in out


def test_it_continues_after_ctrl_c(run, author, whole):
    def interrupt(passage):
        if passage.source == "boat.md":
            raise KeyboardInterrupt

    OUTPUT.unlink()
    author.before = interrupt
    code, _, err = run()
    assert code == 130
    assert "2 of 4 passages are done" in err
    author.before = lambda passage: None
    assert run()[0] == 0
    assert (OUTPUT.read_bytes(), len(author.asked)) == (whole, 4)


KILLED = """
import os, sys
import mlxtune
from mlxtune.questioning import job
from tests.commands.test_questions import Author

job.write_questions = Author()
job.write_questions.before = lambda each: each.source == "boat.md" and os.kill(os.getpid(), 9)
mlxtune.questions(model=sys.argv[1], data="notes", output="questions.jsonl")
"""


@pytest.mark.slow
def test_it_continues_after_a_kill(run, author, whole, one_block):
    OUTPUT.unlink()
    environment = os.environ | {"PYTHONPATH": str(Path(tiny.__file__).parents[1])}
    killed = subprocess.run([sys.executable, "-c", KILLED, one_block], env=environment, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert run()[0] == 0
    assert (OUTPUT.read_bytes(), len(author.asked)) == (whole, 2)


@pytest.mark.parametrize("line", [0, 3, 4, 11])
def test_it_continues_after_a_torn_line(run, whole, line):
    lines = whole.splitlines(keepends=True)
    OUTPUT.write_bytes(b"".join(lines[:line]) + lines[line][:60])
    code, out, err = run()
    assert (code, OUTPUT.read_bytes()) == (0, whole)
    assert "No question was kept" not in out
    assert "incomplete" in err
    assert rows_in(OUTDATED) == [{"incomplete_line": lines[line][:60].decode()}]


def test_a_line_that_is_torn_at_any_byte_is_recognized():
    row = ADDED | {"teacher_context": 'é "\x01\\\n', "source": "a"}
    line = json.dumps(row, ensure_ascii=False).encode()
    for end in range(1, len(line) + 1):
        OUTPUT.write_bytes(line + b"\n" + line[:end])
        QuestionsFile(OUTPUT).remove_torn_line()
        assert rows_in() == ([row, row] if end == len(line) else [row])


def test_a_full_disk_leaves_only_whole_passages(run, author, whole):
    first_two = b"".join(whole.splitlines(keepends=True)[:6])
    OUTPUT.write_bytes(first_two)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    full = (len(first_two) + 300, limits[1])
    author.before = lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, full)
    try:
        code, _, err = run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, OUTPUT.read_bytes()) == (1, first_two)
    assert "Check the disk" in err


def test_an_edit_redoes_one_passage_and_the_users_changes_stay(run, author, whole):
    rows = rows_in()
    rows[0]["messages"][1]["content"] = "By the café."
    rows[3]["note"] = "checked"
    del rows[1]
    tiny.write_jsonl(OUTPUT, [ADDED, *rows])
    OUTPUT.chmod(0o600)
    edit("bees.md", "July", "August")
    assert "Moved 3 questions to questions.jsonl.outdated" in run()[2]
    assert author.asked == ["It is harvested in August."]
    assert rows_in()[:-3] == [ADDED, *rows[:2], *rows[5:]]
    assert rows_in(OUTDATED) == rows[2:5]
    assert {path.stat().st_mode & 0o777 for path in (OUTPUT, OUTDATED)} == {0o600}

    edit("bees.md", "August", "July")
    assert "Brought back 3 questions" in run()[2]
    assert rows_in() == [ADDED, *rows[:2], *rows[5:], *rows[2:5]]
    assert len(author.asked) == 1


def test_deleting_all_rows_of_a_passage_asks_for_it_again(run, author, whole):
    tiny.write_jsonl(OUTPUT, [row for row in rows_in() if row["source"] != "boat.md"])
    run()
    assert author.asked == ["The boat is called Petrel."]
    assert sorted(OUTPUT.read_bytes().splitlines()) == sorted(whole.splitlines())


def test_a_renamed_or_copied_document_is_not_asked_about_again(run, author, whole):
    Path("notes/boat.md").rename("notes/shed/petrel.md")
    Path("notes/wasps.md").write_text(NOTES["bees.md"], "utf-8")
    run()
    assert not author.asked
    assert OUTPUT.read_bytes() == whole.replace(b"boat.md", b"shed/petrel.md")


@pytest.mark.parametrize("mishap", ["unreadable", "one document"])
def test_rows_come_back_after_a_mishap(run, author, whole, mishap):
    if mishap == "unreadable":
        Path("notes/boat.md").write_bytes(b"\xff\x00\xfe")
    run(data="notes/bees.md" if mishap == "one document" else "notes")
    assert b"Petrel" not in OUTPUT.read_bytes()
    Path("notes/boat.md").write_text(NOTES["boat.md"])
    run()
    assert sorted(OUTPUT.read_bytes().splitlines()) == sorted(whole.splitlines())
    assert not author.asked
    assert not OUTDATED.exists()


def test_a_stop_in_the_middle_of_a_move_loses_and_doubles_nothing(run, whole, monkeypatch):
    def stop_before_the_output(file, path, rows):
        if path == OUTPUT:
            raise KeyboardInterrupt
        replace(file, path, rows)

    replace, rows = QuestionsFile._replace, rows_in()
    Path("notes/bees.md").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(QuestionsFile, "_replace", stop_before_the_output)
        assert run()[0] == 130
    run()
    assert (rows_in(OUTDATED), rows_in()) == (rows[:6], rows[6:])


@pytest.mark.parametrize("text", [None, "", "The tax is due in May."])
def test_a_wrong_folder_changes_nothing(run, whole, text):
    if text is not None:
        Path("other").mkdir()
        Path("other/tax.md").write_text(text)
    code, _, err = run(data="other")
    assert (code, OUTPUT.read_bytes()) == (2, whole)
    assert "other" in err
    assert not OUTDATED.exists()


@pytest.mark.parametrize(
    "text", [json.dumps(ADDED) + "\n", json.dumps(ADDED) + '\n{"mess', "Dear diary", "7\n"]
)
def test_somebody_elses_file_is_left_alone(run, author, text):
    OUTPUT.write_text(text)
    code, _, err = run()
    assert (code, OUTPUT.read_text()) == (2, text)
    assert "questions.jsonl" in err


def test_a_typing_mistake_in_the_last_line_is_named_and_stays(run, whole):
    mistyped = whole + json.dumps(ADDED).replace("Hi.", 'Say "hi".').encode()
    OUTPUT.write_bytes(mistyped)
    edit("bees.md", "July", "August")
    code, _, err = run()
    assert (code, OUTPUT.read_bytes()) == (2, mistyped)
    assert "questions.jsonl:13: not valid JSON" in err


SAVED_AS = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no last newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "array": lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=1).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_it_continues_a_file_as_an_editor_saved_it(run, author, whole, form):
    OUTPUT.write_bytes(SAVED_AS[form]("".join(whole.decode().splitlines(keepends=True)[:9])))
    assert run()[0] == 0
    assert (OUTPUT.read_bytes(), len(author.asked)) == (whole, 1)


def test_decomposed_accents_are_the_same_passage(run, author, whole):
    OUTPUT.write_text(unicodedata.normalize("NFD", whole.decode()), "utf-8")
    assert run()[0] == 0
    assert not author.asked


def test_the_file_may_be_saved_while_it_is_written(run, author, whole):
    def save_as_an_editor(_passage):
        if OUTPUT.exists():
            Path("saved").write_bytes(OUTPUT.read_bytes().rstrip())
            Path("saved").replace(OUTPUT)

    OUTPUT.unlink()
    author.before = save_as_an_editor
    run()
    assert OUTPUT.read_bytes() == whole


def test_an_output_may_be_a_link_into_the_documents(run, author, whole):
    OUTPUT.rename("notes/questions.jsonl")
    OUTPUT.symlink_to("notes/questions.jsonl")
    edit("boat.md", "Petrel", "Tern")
    assert run()[0] == run()[0] == 0
    assert OUTPUT.is_symlink()
    assert (len(rows_in()), len(author.asked)) == (12, 1)


def test_a_second_run_at_once_is_refused(run, author, one_block):
    def start_another(_passage):
        with pytest.raises(mlxtune.InputError, match="Another process is writing"):
            mlxtune.questions(model=one_block, data="notes", output=OUTPUT.absolute())

    author.before = start_another
    assert run()[0] == 0
    assert len(rows_in()) == 12


def test_a_question_that_the_file_has_already_is_dropped(author, whole, one_block, capsys):
    own = {"messages": [{"role": "user", "content": "why - the oar is RED?"}]}
    tiny.write_jsonl(OUTPUT, [*rows_in(), own])
    for name in ("Oar", "Paddle"):
        Path("notes", f"{name}.txt").write_text("The oar is red.")
    capsys.readouterr()
    summary = mlxtune.questions(model=one_block, data=Path("notes"), output=OUTPUT, quiet=True)
    assert (summary.asked, summary.kept, summary.dropped) == (2, 2, {"repeated": 4})
    assert summary.without_questions == ['Paddle.txt ("The oar is red.")']
    assert summary.rows == len(rows_in()) == 15
    assert author.per_fact == QUESTIONS_PER_FACT
    assert capsys.readouterr() == ("", "")


def test_progress_in_a_pipe_has_the_time_left(run, author, monkeypatch):
    class Clock:
        monotonic = staticmethod(lambda: 600 * len(author.asked))

    monkeypatch.setattr(progress_bar, "time", Clock)
    assert "Writing questions: 1 of 4 passages so far. About 30 minutes left." in run()[2]


def test_mistakes_in_the_command_are_explained(run, cli, tmp_path):
    base = tiny.save(tmp_path / "base", template=None, num_hidden_layers=1)
    short = tiny.save(tmp_path / "short", max_position_embeddings=32, num_hidden_layers=1)
    results = {
        "has no chat template": run(model=base),
        "cannot be asked about bees.md": run(model=short),
        "ends in .jsonl": run(output="notes/boat.md"),
        "a folder that exists": run(output="nowhere/questions.jsonl"),
        "--model and --data": cli("questions", "--data", "notes", "--output", OUTPUT),
    }
    for message, (code, _, err) in results.items():
        assert code == 2
        assert message in err
    assert not OUTPUT.exists()


def test_a_model_that_can_think_is_told_not_to_and_keeping_nothing_fails(run, tmp_path):
    template = tiny.TEMPLATE + "{% if enable_thinking %}{{ raise_exception('Hm') }}{% endif %}"
    model = scripted.save(tmp_path / "model", ["<think>", "</think>", "No."], template)
    code, _, err = run("--per-fact", 1, model=model)
    assert code == 1
    assert "Kept 0 of 4 questions" in err
    assert "Hm" in run("--chat-template-kwargs", "{enable_thinking: true}", model=model)[2]


def test_a_model_that_thinks_all_the_same_gets_room_for_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr(asking, "_ASKING", replace(asking._ASKING, max_tokens=3))
    model = scripted.save(tmp_path / "model", ["<think>", "Well", " then", "</think>", "No."])
    _, _, err = run("--per-fact", 1, model=model)
    assert "4 not a question" in err


def test_ten_times_the_documents_take_the_same_memory_in_mlx(run, tmp_path, monkeypatch):
    def measured(*arguments):
        mx.reset_peak_memory()
        samples = sample(*arguments)
        mx.synchronize()
        readings.append((mx.get_active_memory(), mx.get_peak_memory()))
        return samples

    sample, readings = Session.sample, []
    monkeypatch.setattr(Session, "sample", measured)
    model = scripted.save(tmp_path / "model", ["No."])
    Path("many").mkdir()
    for number in range(20):
        Path("many", f"{number:02}.txt").write_text(f"Locker {number:02} is in the cellar.")
    run("--per-fact", 2, model=model, data="many")
    live, peak = zip(*readings, strict=True)
    assert len(readings) >= 20
    assert max(live) == max(live[: len(live) // 10])
    # A peak varies by a quarter, with the moment at which the CPU's thread frees an array.
    assert max(peak) <= 1.6 * max(peak[: len(peak) // 10])
