"""An installed mlxtune needs nothing from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.runs import metrics


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_once_installed(source, tmp_path, config, config_file):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree("mlxtune", copy / "mlxtune")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", copy)
        [package] = copy.glob("dist/*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
            run("git", *command, cwd=copy)
        package = f"git+{copy.as_uri()}"
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--target", site)
    run(sys.executable, "-m", "pip", "install", *options, package)
    shutil.rmtree(copy)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    home = run(sys.executable, "-c", "import mlxtune; print(mlxtune.__file__)", **outside)
    assert home.startswith(str(site))
    run(site / "bin" / "mlxtune", "lora", "-c", config_file(chat_template="chatml"), **outside)
    assert len(metrics(config["adapter_path"], "step")) == 4


@pytest.mark.parametrize(
    ("machine", "macos", "words"), [("x86_64", "15.1", "Rosetta"), ("arm64", "13.6", "macOS 14")]
)
def test_the_set_up_turns_away_a_mac_that_has_no_mlx(tmp_path, machine, macos, words):
    answers = {"uname": f"[ $# = 0 ] && echo Darwin || echo {machine}", "sw_vers": f"echo {macos}"}
    for name, answer in answers.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{answer}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    found = subprocess.run(["scripts/setup"], env=environment, capture_output=True, text=True)
    assert (found.returncode, words in found.stderr) == (1, True)
