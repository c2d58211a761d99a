"""The manual's examples run, and its generated page is current."""

import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

from mlxtune.commands.table import parse
from tests import tiny

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text("utf-8"))]


def test_the_settings_page_is_current():
    script = runpy.run_path("scripts/settings_page.py")
    assert script["PAGE"].read_text("utf-8") == script["page"]()


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split()[-1])
def test_python_examples(code, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"MODEL": model_folder, "ROWS": tiny.texts(4)}
    exec(code, names)
    assert names.keys() & {"result", "loss", "watch"}


def test_the_tutorial_runs(cli, model_folder, tmp_path, monkeypatch):
    """With a tiny model, and the first few of its rows."""
    text = Path("docs/tutorial.md").read_text("utf-8")
    rows = Path(example := "examples/persona/chats.jsonl").read_text().splitlines(keepends=True)
    assert blocks("json")[0] == rows[0]
    monkeypatch.chdir(tmp_path)
    Path(example).parent.mkdir(parents=True)
    Path(example).write_text("".join(rows[:4]))
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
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
        "ollama/Modelfile",
    ):
        assert Path(made).exists()


def test_commands_parse():
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("mlxtune")]
    assert commands
    assert all(parse(command[1:]).command for command in commands)


@pytest.mark.parametrize(("number", "objective"), [(0, "sft"), (1, "dpo")])
def test_the_example_rows_agree(cli, config_file, tmp_path, number, objective):
    (tmp_path / "a.jsonl").write_text(blocks("jsonl")[number])
    config = config_file(data=str(tmp_path / "a.jsonl"), objective=objective)
    rows = cli("data", "-c", config, "--jsonl")[1].splitlines()
    assert (len(rows), len(set(rows))) == (5, 2)


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]+)(#([^)]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in map(anchor_of, headings)
