"""The table of commands, their help, and `train` as another name for `lora`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mlxtune import Config
from mlxtune.commands import table
from mlxtune.device.failures import RELAX_WATCHDOG
from mlxtune.session.loss_runner import LossRunner
from tests.failing_gpu import WATCHDOG
from tests.runs import metrics


@pytest.fixture
def shown(cli, capsys):
    """Return what is printed for arguments such as `--help`, which end the program at once."""

    def run(*arguments):
        with pytest.raises(SystemExit, match="0"):
            cli(*arguments)
        return capsys.readouterr().out

    return run


def flags_in(help_text):
    return re.findall(r"^  (?:-\w[ A-Z]*, )?(--[\w-]+)", help_text, re.MULTILINE)


def test_the_version_is_shown(shown):
    assert shown("--version").startswith("mlxtune 0.")


def test_the_list_of_commands_has_lora_and_train_on_one_line(shown):
    names = re.findall(r"^    (\S+(?: \(\w+\))?)", shown("--help"), re.MULTILINE)
    assert "lora (train)" in names
    assert "train" not in names


@pytest.mark.parametrize("name", ["lora", "train"])
def test_the_help_for_training_opens_with_what_most_runs_need(shown, name):
    text = shown(name, "--help")
    usage, _summary, first_group, *_ = text.split("\n\n")
    assert usage.startswith(f"usage: mlxtune {name} ")
    assert first_group.startswith("what most runs need:")
    common = flags_in(first_group)
    assert {"--config", "--model", "--data", "--iters", "--learning-rate"} <= set(common)
    assert len(common) <= 13

    settings = Config.model_fields.keys() - {"run_record"}
    every_flag = ["--help", "--config", *("--" + key.replace("_", "-") for key in settings)]
    assert sorted(flags_in(text)) == sorted(every_flag)


@pytest.mark.parametrize(
    ("command", "own_flag"), [("data", "--train-on"), ("plan", "--offload"), ("chat", "--base")]
)
def test_other_commands_show_only_their_own_flags(shown, command, own_flag):
    flags = flags_in(shown(command, "--help"))
    assert own_flag in flags
    assert "--learning-rate" not in flags


def test_train_restarts_and_resumes_under_its_own_name(cli, config_file, config, monkeypatch):
    forward_backward, restarts = LossRunner.forward_backward, []

    def struck_by_the_watchdog(*arguments):
        if RELAX_WATCHDOG not in os.environ:
            raise RuntimeError(WATCHDOG)
        return forward_backward(*arguments)

    def execve(program, command, environment):
        restarts.append(command[1:])
        monkeypatch.setattr(os, "environ", environment)
        assert cli(*command[3:])[0] == 0

    monkeypatch.delenv(RELAX_WATCHDOG, raising=False)
    monkeypatch.setattr(LossRunner, "forward_backward", struck_by_the_watchdog)
    monkeypatch.setattr(os, "execve", execve)
    file, run = config_file(), config["adapter_path"]
    assert cli("train", "--conf", file)[0] == 0
    assert restarts == [["-m", "mlxtune", "train", "--conf", file]]
    assert cli("train", "--resume", "--adapter-path", run, "--iters", 5)[0] == 0
    assert [step["iter"] for step in metrics(run, "step")] == [1, 2, 3, 4, 5]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Only Linux has a device that is full.")
@pytest.mark.parametrize("name", ["lora", "train"])
def test_a_run_succeeds_although_its_lines_are_lost(cli, config_file, monkeypatch, name):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert cli(name, "-c", config_file(iters=1))[0] == 0


GREET = """
def run(arguments):
    print(f"Hello, {arguments.name}.")
    return 3
"""


def test_a_new_command_is_one_file_and_one_entry(cli, shown, tmp_path, monkeypatch):
    (tmp_path / "greet.py").write_text(GREET)
    monkeypatch.setattr("mlxtune.commands.__path__", [str(tmp_path)])
    entry = table.Command(
        module="greet", summary="Say hello.", usage="[flags]", flags=[table.Flag("--name")]
    )
    monkeypatch.setitem(table.COMMANDS, "greet", entry)
    assert "Say hello." in shown("--help")
    assert cli("greet", "--name", "Ada") == (3, "Hello, Ada.\n", "")


EVERY_HELP = """
import contextlib, sys
from mlxtune.cli import main
from mlxtune.commands.table import COMMANDS
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
print("mlx.core" in sys.modules)
"""


def test_no_commands_help_imports_mlx():
    printed = subprocess.check_output([sys.executable, "-c", EVERY_HELP], text=True)
    assert printed.count("usage: mlxtune") == len(table.COMMANDS)
    assert printed.splitlines()[-1] == "False"
