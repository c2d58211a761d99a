"""What a run that samples says as it goes: its line, its time, and a sampler that disagrees."""

import logging

import pytest

from mlxtune import events
from mlxtune.config import load_config
from mlxtune.output.terminal import Display
from mlxtune.training.pace import Pace
from tests import tiny
from tests.training.test_resume import PowerCutError, fail_at

REWARD = "def letters(completions):\n    return [sum(map(str.isalpha, c)) for c in completions]"


@pytest.fixture
def config(config, tmp_path, one_block, caplog):
    caplog.set_level(logging.INFO, "mlxtune")
    return config | tiny.short_grpo(one_block, tmp_path, REWARD)


def said(caplog, key):
    return [record.getMessage() for record in caplog.records if getattr(record, "key", "") == key]


def step(iteration, seconds=1, **figures):
    memory = dict.fromkeys(("peak_bytes", "active_bytes", "cache_bytes", "process_bytes"), 0)
    return events.Step(iteration, 0, 0, None, 1, 1, seconds, **memory, metrics=figures)


def test_the_line_has_turns_and_calls_and_averages_a_figure_over_the_steps_that_have_it(capsys):
    figures = {"reward": 1, "reward_std": 0, "completion_length": 30, "turns": 2.5}
    display = Display(steps_per_report=2)
    display(step(1, **figures, calls=1, failed_calls_share=0.5, sampler_kl=0.0004))
    display(step(2, **figures, calls=2, failed_calls_share=0))
    assert "turns 2.5, calls 1.5 (17% failed), sampler kl 4e-04, rate" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("beta", "expected"),
    [(0, "10 minutes to 70 minutes"), (0.1, "15 minutes to 70 minutes")],
)
def test_the_time_ranges_from_sampling_alone_to_the_longest_answers(config, caplog, beta, expected):
    """Ten rounds are left. Each samples for a minute, and writes a quarter of what it may."""
    changes = {"iters": 22, "num_iterations": 2, "max_completion_length": 100, "beta": beta}
    pace = Pace(load_config(config | changes), longest_step_seconds=90)
    pace.note_sampling(60)
    pace.note_steps([step(1, 75, completion_length=50, turns=2)])
    assert not said(caplog, "time")
    pace.note_steps([step(2, 15, completion_length=50, turns=2)])
    [message] = said(caplog, "time")
    assert expected in message
    assert "this pace it is 15 minutes" in message


def test_the_time_comes_again_only_if_the_pace_leaves_its_range(config, caplog):
    pace = Pace(load_config(config | {"iters": 127}), longest_step_seconds=0)
    for iteration in range(1, 128):
        seconds = 60 if iteration < 8 else 10
        pace.note_sampling(seconds / 2)
        pace.note_steps([step(iteration, seconds, completion_length=2)])
    _, second = said(caplog, "time")
    assert "this pace it is 19 minutes" in second  # After iteration 15, 112 are left.


def test_the_time_comes_after_the_first_whole_round(train, cli, config_file, caplog):
    def note(event):
        if event.event == "step":
            times_before[event.iter] = len(said(caplog, "time"))

    assert "Time: the run gives a range" in cli("plan", "-c", config_file())[1]
    times_before = {}
    settings = {"iters": 7, "grad_accumulation_steps": 2, "resume": True}
    with pytest.raises(PowerCutError):
        train([note, fail_at(1)], **settings)
    train([note], **settings)
    assert list(times_before.values()) == [0, 0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(("noise", "warnings"), [(0, 0), (200, 1)])
def test_a_trainer_that_disagrees_with_the_sampler_is_told_once(train, caplog, noise, warnings):
    train(iters=6, neftune_alpha=noise)
    assert len(said(caplog, "sampler-differs")) == warnings
