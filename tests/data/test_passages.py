"""A folder of documents as `data`: each passage is a row of text, and none is cut."""

import pytest

from mlxtune.errors import InputError
from tests.documents_on_disk import write, write_pdf
from tests.runs import of_kind

NOTES = {"shed.md": "# Shed\nIt is red.\n## Saws\nThere are two.", "more/pond.txt": "Deep.\nCold."}
TEXTS = ["more > pond\n\nDeep.\nCold.", "Shed\n\nIt is red.", "Shed > Saws\n\nThere are two."]


@pytest.fixture
def notes(tmp_path):
    return write(tmp_path / "notes", NOTES)


@pytest.fixture
def texts(rows, tokenizer):
    def run(data, **settings):
        found = rows(data, **settings)
        return [tokenizer.decode(row["tokens"], skip_special_tokens=True) for row in found]

    return run


def test_passages_give_the_tokens_of_the_same_texts_in_jsonl(notes, rows, tmp_path):
    lines = "".join('{"text": "' + text.replace("\n", "\\n") + '"}\n' for text in TEXTS)
    expected = rows(write(tmp_path / "set", {"train.jsonl": lines}))
    assert rows(notes) == expected
    assert "No passage is held out" in rows.said and "no validation set" not in rows.said
    assert rows(notes / "shed.md") == expected[1:]
    assert rows(notes, text_feature="body") == expected


@pytest.mark.parametrize("limit", [24, 40, 101])
def test_a_passage_is_split_rather_than_cut(limit, tmp_path, rows, tokenizer):
    words = [f"é{number}." if number % 7 == 0 else f"w{number}" for number in range(300)]
    folder = write(tmp_path / "notes", {"a.md": "# Shed\n" + " ".join(words)})
    found = []
    for row in rows(folder, max_seq_length=limit):
        assert len(row["tokens"]) <= limit and row["tokens"][-1] == tokenizer.eos_token_id
        title, *text = tokenizer.decode(row["tokens"], skip_special_tokens=True).split()
        assert title == "Shed"
        found += text
    assert "".join(found) == "".join(words) and " cut " not in rows.said


def test_a_title_that_leaves_no_room_is_refused(notes, refusal):
    assert "of each row. Raise max_seq_length" in refusal(notes, max_seq_length=16)


def test_text_files_and_data_sets_keep_their_meaning(notes, texts, rows):
    assert texts(notes / "more" / "pond.txt") == texts(notes / "more") == ["Deep.", "Cold."]
    assert texts(write(notes, {"todo.txt": "Dig.\nSow."})) == ["Dig.", "Sow."]
    assert "because of todo.txt. So its documents (shed.md) are not trained on" in rows.said
    assert texts(write(notes, {"train.txt": "Rake."})) == ["Rake."]
    assert "documents" not in rows.said.replace(str(notes), "")


def test_unread_files_are_named_once_also_when_the_rows_are_cached(notes, texts, rows):
    write_pdf(notes / "scan.pdf", [[]])
    texts(notes)
    write(notes, {"photo.png": "a"})
    for _ in range(2):
        assert texts(notes) == TEXTS
        assert rows.said.count("scan.pdf") == rows.said.count("photo.png") == 1


def test_what_cannot_be_trained_on_gets_the_fix(notes, refusal):
    assert "Set streaming: false" in refusal(notes, streaming=True)
    assert "documents, which have no test set" in refusal(notes, train=True, test=True)
    assert "Save it as .docx" in refusal(write(notes, {"a.doc": "a"}) / "a.doc")


def test_a_run_trains_on_every_passage_and_resumes_only_on_the_same_documents(notes, train):
    settings = {"data": str(notes), "batch_size": 3}
    events = train(iters=1, **settings)
    assert len(of_kind(events, "step")) == 1 and not of_kind(events, "validation")
    write(notes, {"shed.md": NOTES["shed.md"].replace("red", "tan")})
    with pytest.raises(InputError, match="data"):
        train(iters=2, resume=True, **settings)
    write(notes, NOTES | {".DS_Store": "a"})
    assert len(of_kind(train(iters=2, resume=True, **settings), "step")) == 1
