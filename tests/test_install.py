"""An installed mlxtune needs nothing from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.runs import metrics


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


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
