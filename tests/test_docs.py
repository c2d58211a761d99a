"""The manual's examples run, and its links lead somewhere, and its generated page is current."""

import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

from mlxtune.commands.table import parse
from tests import tiny

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]


def blocks(language, page=None):
    """Return the code blocks in a language, from one page of docs/ or from the whole manual."""
    paths = [Path("docs", page)] if page else PAGES
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [block for path in paths for block in pattern.findall(path.read_text("utf-8"))]


def test_the_settings_page_is_current():
    script = runpy.run_path("scripts/settings_page.py")
    assert script["PAGE"].read_text("utf-8") == script["page"]()


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split()[-1])
def test_python_examples(code, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"MODEL": model_folder, "ROWS": tiny.texts(4)}
    exec(code, names)
    assert names.keys() & {"result", "loss", "watch"}


@pytest.mark.slow
def test_the_tutorial_runs(cli, model_folder, tmp_path, monkeypatch):
    """With a tiny model, and the first few of its rows."""
    example = Path("examples/persona/chats.jsonl")
    rows = example.read_text().splitlines(keepends=True)
    assert blocks("json", "tutorial.md") == rows[:1]
    commands = "".join(blocks("sh", "tutorial.md"))
    monkeypatch.chdir(tmp_path)
    example.parent.mkdir(parents=True)
    example.write_text("".join(rows[:4]))
    for line in re.sub(r"HuggingFaceTB/\S+", model_folder, commands).splitlines():
        program, *arguments = shlex.split(line)
        if program == "mlxtune":
            code, _, said = cli(*arguments)
            assert code == 0, said
        else:
            subprocess.run([program, *arguments], check=True)
    for made in (
        "adapters/report.html",
        "sweep/best.yaml",
        "tuned-model/README.md",
        "tuned/Modelfile",
    ):
        assert Path(made).exists()


@pytest.mark.slow
def test_classifying_and_continuing_on_new_data(cli, model_folder, tmp_path, monkeypatch):
    """The second recipe goes on from the adapter that the first has made."""
    [classifying] = [block for block in blocks("sh", "classifying.md") if "new.csv" in block]
    [table] = blocks("csv", "classifying.md")
    [settings] = blocks("yaml", "classifying.md")
    [continuing] = [block for block in blocks("sh", "training.md") if "more-data" in block]
    monkeypatch.chdir(tmp_path)
    more = "1043,Wrong sum,It is too high.,billing\n1044,No code,It never came.,login\n"
    Path("tickets.csv").write_text(table + more)
    Path("new.csv").write_text("Subject,Body\nRefund,I want one.\n")
    tiny.write_jsonl(Path("more-data.jsonl"), [{"prompt": "Lost", "completion": "login"}])
    for line in re.sub(r"HuggingFaceTB/\S+", model_folder, classifying + continuing).splitlines():
        code, _, said = cli(*shlex.split(line)[1:])
        assert code == 0, said
    assert "macro_f1" in Path("adapters/evaluation.json").read_text()
    assert re.search("one.,(billing|login),", Path("labelled.csv").read_text())
    assert all(line in Path("config.yaml").read_text() for line in settings.splitlines())
    assert Path("adapters-2/adapters.safetensors").exists()


def test_commands_parse():
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("mlxtune")]
    assert commands
    assert all(parse(command[1:]).command for command in commands)


@pytest.mark.parametrize(("page", "objective"), [("data.md", "sft"), ("objectives.md", "dpo")])
def test_the_example_rows_agree(cli, config_file, tmp_path, page, objective):
    """Each page shows five rows, and says that the last four give the same tokens."""
    (tmp_path / "a.jsonl").write_text(blocks("jsonl", page)[0])
    config = config_file(data=str(tmp_path / "a.jsonl"), objective=objective)
    rows = cli("data", "-c", config, "--jsonl")[1].splitlines()
    assert len(rows) == 5
    assert rows[0] != rows[1]
    assert len(set(rows[1:])) == 1


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, Path("CHANGELOG.md")], ids=str)
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    manual = Path("README.md").read_text("utf-8").partition("## Manual")[2]
    listed = re.findall(r"\]\((docs/[^)]+)\)", manual)
    assert sorted(map(Path, listed)) == sorted(Path("docs").glob("*.md"))
