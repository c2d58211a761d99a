"""Every word of a document is in a passage, and what is not read is named."""

import os
import random
import re
import subprocess
import sys
import unicodedata
import zipfile

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from mlxtune.documents import limits
from mlxtune.documents.folder import is_documents, read_passages
from mlxtune.documents.listing import MAX_FOLDER_DEPTH
from mlxtune.errors import InputError
from tests.documents_on_disk import write, write_blocks, write_pdf

WORD = re.compile(r"é\d+x")


def read(path, **options):
    return [(passage.title, passage.text) for passage in read_passages(path, **options)]


@pytest.fixture
def read_one(tmp_path):
    return lambda name, content, **options: read(write(tmp_path, {name: content}) / name, **options)


@pytest.fixture
def said(caplog):
    return lambda key: [record.message for record in caplog.records if record.key == key]


def random_blocks(draw):
    """Return headings and paragraphs whose words are all different, and numbered in order."""
    blocks, number = [], 0
    for _ in range(draw.randint(1, 14)):
        level = draw.choice([0, 0, 0, 1, 2, 2, 3, 5])
        words = []
        for _ in range(draw.choice([1, 2, 3, 60] if level else [1, 10, 150])):
            words.append(f"é{number}x" + draw.choice(["", "", "", ",", ".", "?"]))
            number += 1
        blocks.append((level, " ".join(words)))
    return blocks


@pytest.mark.parametrize("suffix", [".md", ".txt", ".html", ".docx", ".pdf"])
def test_every_word_is_in_a_passage_in_order(suffix, tmp_path):
    for seed in range(8 if suffix == ".docx" else 40):
        draw = random.Random(seed)
        blocks, characters = random_blocks(draw), draw.choice([30, 200, 1000])
        path = tmp_path / f"note{suffix}"
        write_blocks(path, blocks)
        found = []
        for title, text in read(path, characters=characters):
            assert len(text) <= characters
            found += [word for word in WORD.findall(title) if word not in found]
            found += WORD.findall(text)
        words = WORD.findall(" ".join(text for _, text in blocks))
        # A document's title also stands over whatever is written above it.
        in_title = WORD.findall(title.split(" > ")[0])
        assert set(found) == set(words), seed
        assert [w for w in found if w not in in_title] == [w for w in words if w not in in_title]


@pytest.mark.parametrize("suffix", [".md", ".html", ".docx"])
def test_a_passage_has_the_headings_that_it_is_under(suffix, tmp_path):
    path = tmp_path / f"shed{suffix}"
    blocks = [(1, "Tools"), (0, "a"), (2, "Saws"), (3, "Bow"), (0, "b"), (2, "None"), (2, "Axes")]
    write_blocks(path, [*blocks, (0, "c")])
    under = [("Tools", "a"), ("Tools > Saws > Bow", "b"), ("Tools", "None"), ("Tools > Axes", "c")]
    assert read(path) == under
    write_blocks(path, [(1, "Tools"), (0, "a"), (1, "Seeds"), (0, "b")])
    assert read(path) == [("shed > Tools", "a"), ("shed > Seeds", "b")]


@pytest.mark.parametrize(
    ("text", "passages"),
    [
        ("Shed\n====\n\na\n\nSaws\n---\nb", [("Shed", "a"), ("Shed > Saws", "b")]),
        ("# Shed\n```sh\n# no heading\n```", [("Shed", "```sh\n# no heading\n```")]),
        ("# Shed\n> # quoted", [("Shed", "> # quoted")]),
        ("---\ntitle: 'Shed: 1'\n---\n## Saws\nb", [("Shed: 1 > Saws", "b")]),
        (
            "---\nby: me\ntitle: Shed\non: 1\n---\n# Shed\nb",
            [("Shed", "by: me\non: 1"), ("Shed", "b")],
        ),
        ("---\nnot: [yaml\n---\nb", [("a", "not: [yaml\n\nb")]),
        ("# Only this", [("Only this", "Only this")]),
        ("#\nb", [("a", "b")]),
        ("word " * 50 + "end\n---", [("a", "word " * 50 + "end\n---")]),
    ],
)
def test_markdown(text, passages, read_one):
    assert read_one("a.md", text) == passages


def test_a_long_text_is_split_at_paragraphs_and_then_at_sentences(read_one):
    text = "One. Two.\n\nThe 🪚 is in the\nshed. The axe is\nunder the bench."
    found = [text for _, text in read_one("a.txt", text, characters=36)]
    assert found == ["One. Two.", "The 🪚 is in the\nshed.", "The axe is\nunder the bench."]


def test_html_is_read_as_it_is_shown(read_one):
    page = """<html><head><title> The
    shed </title><style>p {color: red}</style><script>alert(1)</script></head><!-- unseen -->
    <body><header>Top</header><nav>Menu</nav><template>unseen</template>
    <p># 1 is a_b &amp; <a href="saws.html">un<b>cut</b></a><img src="a.png"><p>```
    <h2>Sizes <i>now</i></h2><ul><li>10<sup>2</sup><li>5</ul>
    <table><tr><th>Tool<th>Cost<tr><td>Saw<td>9</table>"""
    assert read_one("a.HTM", page) == [
        ("The shed", "Top\n\nMenu\n\n# 1 is a_b & uncut\n\n```"),
        (
            "The shed > Sizes now",
            "- 10<sup>2</sup>\n- 5\n\n| Tool | Cost |\n| --- | --- |\n| Saw | 9 |",
        ),
    ]


def test_paragraphs_that_are_never_closed_are_not_nested(read_one):
    found = read_one("a.html", "<p>word" * 500)
    assert " ".join(text for _, text in found).split() == ["word"] * 500


def test_word_has_its_title_and_tables_and_equations_are_named(tmp_path, said):
    document = docx.Document()
    document.add_heading("The shed", 0)
    document.add_heading("Costs", 1)
    table = document.add_table(2, 2)
    for cell, text in zip(table._cells, ["Tool", "Cost", "Saw <b>", "9"], strict=True):
        cell.text = text
    equation = parse_xml(f"<m:oMath {nsdecls('m')}><m:r><m:t>x</m:t></m:r></m:oMath>")
    document.add_paragraph()._p.append(equation)
    field = f"<w:fldSimple {nsdecls('w')}><w:r><w:t>1</w:t></w:r></w:fldSimple>"
    document.add_paragraph()._p.append(parse_xml(field))
    document.save(tmp_path / "a.docx")
    table = "| Tool | Cost |\n| --- | --- |\n| Saw <b> | 9 |"
    assert read(tmp_path) == [("The shed > Costs", table)]
    assert "a.docx has equations and fields" in said("document-partly-read")[0]


def test_a_pdfs_pages_without_text_are_named(tmp_path, said):
    write_pdf(tmp_path / "a.pdf", [["The wheel-", "barrow is"], [], ["red."], []])
    assert read(tmp_path) == [("a", "The wheelbarrow is\nred.")]
    assert "a.pdf has no text on 2 of its 4 pages (2, 4)" in said("document-partly-read")[0]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_text_is_the_same_however_it_was_saved(encoding, newline, read_one):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    passages = [("Café", "5 €\nor so")]
    assert read_one("a.md", saved("---\ntitle: Café\n---\n5 €\nor so\n")) == passages
    assert read_one("Café.txt", saved("5 €\nor so\n")) == passages
    page = "<meta charset=utf-8><h1>Café</h1>\n<p>5 €\nor so"
    assert read_one("a.html", saved(page)) == passages


@pytest.mark.parametrize(
    ("label", "encoding"),
    [("windows-1252", "cp1252"), ("iso-8859-1", "cp1252"), ("iso-8859-1", "utf-8-sig")],
)
def test_html_is_decoded_as_a_browser_would(label, encoding, read_one):
    page = f'<meta charset="{label}"><p>Café, 5 €'
    assert read_one("a.html", page.encode(encoding)) == [("a", "Café, 5 €")]


def test_each_file_that_gives_no_text_is_named_with_its_cause(tmp_path, said):
    files = {
        "blank.md": (" \n", "has no text"),
        "empty.txt": ("", "is empty"),
        "script.html": ("<title>App</title><script>write('a')</script>", "has no text"),
        "windows.txt": ("a\nCafé".encode("cp1252"), "windows.txt:2: this is not UTF-8"),
        "windows.html": ("Café".encode("cp1252"), "Save the file as UTF-8"),
        "half.txt": ("ab".encode("utf-16")[:-1], "UTF-8"),
        "broken.pdf": ("%PDF-1.4 and no more", "is damaged"),
        "broken.docx": ("PK", "is damaged"),
        "old.DOC": ("a", "Save it as .docx"),
        "old.rtf": ("a", "Save it as .docx"),
    }
    write(tmp_path, {name: content for name, (content, _) in files.items()})
    write(tmp_path, {"good.md": "Text.", "mac.pages/preview.pdf": "a"})
    write_pdf(tmp_path / "scan.pdf", [[], []])
    write_pdf(tmp_path / "locked.pdf", [["Secret."]], encrypt="password")
    (tmp_path / "gone.md").symlink_to("nowhere")
    causes = {name: cause for name, (_, cause) in files.items()}
    causes |= {"scan.pdf": "OCR", "locked.pdf": "encrypted", "mac.pages": "Export"}
    causes |= {"gone.md": "cannot be opened"}
    assert read(tmp_path) == [("good", "Text.")]
    notes = dict(note.split(" ", 1) for note in said("unreadable-document"))
    assert len(notes) == len(causes)
    for name, cause in causes.items():
        assert cause in notes[str(tmp_path / name)]


def test_a_folder_without_any_text_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Documents are files that end in \.md"):
        read(tmp_path)
    write_pdf(tmp_path / "scan.pdf", [[]])
    with pytest.raises(InputError, match=r"no text to read .*scan\.pdf has no text"):
        read(tmp_path)


def test_what_is_not_a_document_is_passed_over_in_one_line(tmp_path, caplog):
    others = [".git/a.md", "~$b.docx", "c.png", "run/report.html", "run/adapter_config.json"]
    write(tmp_path, dict.fromkeys(["a.MD", *others], "Text."))
    os.mkfifo(tmp_path / "pipe.md")
    assert read(tmp_path) == [("a", "Text.")]
    [line] = caplog.messages
    assert line.endswith(": .git, c.png, pipe.md, run, ~$b.docx.")


def test_links_are_followed_once(tmp_path):
    write(tmp_path, {"notes/z/a.md": "a", "other/b.md": "b", "unrelated.md": "c"})
    notes = tmp_path / "notes"
    links = {
        "z/loop": "..",
        "up": "..",
        "self": "self",
        "a": "z",
        "a.md": "z/a.md",
        "o": "../other",
    }
    for name, target in links.items():
        (notes / name).symlink_to(target)
    assert [passage.source for passage in read_passages(notes)] == ["o/b.md", "z/a.md"]


def test_names_give_the_same_passages_in_either_unicode_form(tmp_path):
    for form in ("NFC", "NFD"):
        names = [unicodedata.normalize(form, name) for name in ("été/é.txt", "f.txt")]
        found = read_passages(write(tmp_path / form, dict.fromkeys(names, "Text.")))
        assert [(p.source, p.title) for p in found] == [("f.txt", "f"), ("été/é.txt", "été > é")]


@pytest.mark.parametrize(
    ("name", "limit"), [("z.md", limits.MAX_TEXT_BYTES), ("z.pdf", limits.MAX_FILE_BYTES)]
)
def test_a_file_past_the_limit_is_refused_before_any_is_read(name, limit, tmp_path):
    os.truncate(write(tmp_path, {"a.md": "Text.", name: ""}) / name, limit + 1)
    with pytest.raises(InputError, match=rf"{name} has .* the limit is .* Split it"):
        next(read_passages(tmp_path))


def test_a_word_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b" " * (limits.MAX_TEXT_BYTES + 1))
    with pytest.raises(InputError, match=r"a\.docx unpacks to"):
        read(tmp_path)


def test_nesting_is_read_up_to_the_limit_and_refused_past_it(tmp_path, read_one):
    within = limits.MAX_ELEMENT_DEPTH - 2  # Inside html and body.
    assert read_one("a.html", "<div>" * within + "Text.") == [("a", "Text.")]
    for depth in (within + 1, 5000):
        with pytest.raises(InputError, match=r"a\.html has elements nested"):
            read_one("a.html", "Top." + "<div>" * depth + "Text.")
    assert read(write(tmp_path / "ok", {"a/" * MAX_FOLDER_DEPTH + "a.md": "Text."}))
    with pytest.raises(InputError, match="may be nested"):
        read(write(tmp_path / "deep", {"a/" * (MAX_FOLDER_DEPTH + 1) + "a.md": "Text."}))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.md", True),
        ("README.md", True),
        ("a.PDF b.png", True),
        ("a.doc", True),
        ("a.md more/b.txt", True),
        ("more/b.txt", True),
        ("a.md b.csv c.csv", True),
        ("", False),
        (".a.md b.png", False),
        ("a.txt b.txt", False),
        ("a.md b.txt", False),
        ("a.md train.txt", False),
        ("a.md rows.jsonl", False),
        ("a.md valid.jsonl b.jsonl", False),
        ("a.md data/train-00000-of-00001.parquet", False),
        ("README.md a.jsonl b.jsonl", False),
        ("README.md english/train.jsonl", False),
    ],
)
def test_which_folders_are_documents(names, expected, tmp_path):
    assert is_documents(write(tmp_path, dict.fromkeys(names.split(), "Text."))) == expected


def test_without_the_extra_a_folder_is_recognized_and_the_error_has_the_command():
    program = """
import sys
sys.modules.update(dict.fromkeys(["bs4", "mammoth", "pypdfium2", "semantic_text_splitter"]))
from mlxtune.documents.folder import is_documents, read_passages
assert is_documents("examples/documents/notes")
list(read_passages("examples/documents/notes"))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    last = result.stderr.splitlines()[-1]
    assert "InputError" in last and last.endswith("pip install 'mlxtune[documents]'")


def test_the_example_is_read_whole(caplog):
    sources = {passage.source for passage in read_passages("examples/documents/notes")}
    assert len(sources) == 4 and not caplog.messages
