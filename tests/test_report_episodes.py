"""The episodes in a report, as a browser shows them."""

import io
import json
from pathlib import Path

import pytest

from mlxtune.output import rollouts
from mlxtune.output.report import episodes
from tests import tiny
from tests.test_report import HOSTILE, long_run


def episode(reward, row="rows.jsonl:1", text="", calls=1):
    call = {"type": "function", "function": {"name": f"find{text}", "arguments": {"key": "Ada"}}}
    turn = [
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": f"Hm{text}",
            "tool_calls": [call],
        },
        {"role": "tool", "name": f"find{text}", "content": f"1815{text}"},
    ]
    return {
        "row": row,
        "messages": [
            {
                "role": "user",
                "content": [{"type": "image"}, {"type": "text", "text": f"Who{text}"}],
            },
            *turn * calls,
            {"role": "assistant", "content": f"It gets {reward}{text}"},
        ],
        "prompt_messages": 1,
        "reward": reward,
        "rewards": {f"right{text}": reward, "polite": None},
        "advantage": 0.0,
        "extra": {f"note{text}": f"seen{text}"},
        "finish_reason": "max_turns",
        "turns": calls + 1,
        "calls": calls,
        "failed_calls": 1,
    }


def write_run(folder, batches):
    tiny.write_jsonl(folder / "metrics.jsonl", long_run(0))
    for iteration, batch in enumerate(batches, 1):
        rollouts.append(folder / rollouts.FILE, iteration, batch)


def test_the_best_and_the_worst_are_shown_whole_at_five_points(cli, tmp_path, view):
    alike = [episode(9.0), episode(9.0)]
    varied = [episode(reward, "rows.jsonl:2") for reward in (0.5, None, 1.0, -1.0)]
    write_run(tmp_path, [alike + varied] * 41)
    assert cli("report", tmp_path)[0] == 0
    section = view(tmp_path).get_by_label("Episodes")
    points = [f"Iteration {iteration}: rows.jsonl:2" for iteration in (41, 31, 21, 11, 1)]
    assert section.locator("summary").all_inner_texts() == points
    latest = section.locator("details").first
    assert latest.locator("> .part p").all_inner_texts() == ["[image]\nWho"]
    assert latest.locator("h3").all_inner_texts() == [
        "Best of 4: reward 1",
        "Worst of 4: reward -1",
    ]
    best = latest.locator("article").first
    assert best.locator(".part > *").all_inner_texts() == [
        *("Reasoning", "Hm", "Call of find", '{"key": "Ada"}'),
        *("Result of find", "1815", "Assistant", "It gets 1.0"),
    ]
    assert best.locator("tr").all_inner_texts() == ["right\t1", "polite\tnone", "note\tseen"]
    assert "2 turns, 1 call (1 failed), ended at max_turns" in best.inner_text()


def test_text_stays_text(cli, tmp_path, view):
    write_run(tmp_path, [[episode(None, HOSTILE, text=f"{HOSTILE}\x1b\ud800")]])
    assert cli("report", tmp_path)[0] == 0
    page = view(tmp_path)
    assert page.locator("img, script").count() == 0
    for text in page.locator(".part:not(.call) p").all_inner_texts():
        assert text.endswith(f"{HOSTILE}\\x1b\\ud800")


def test_the_page_stays_small_whatever_the_episodes_hold(cli, tmp_path, view):
    text = "\u202e" * 1500 + "end"  # The page spells each of these out, in six characters.
    write_run(tmp_path, [[episode(reward, text=text, calls=60) for reward in (0, 1)]] * 5)
    assert cli("report", tmp_path)[0] == 0
    assert (tmp_path / "report.html").stat().st_size < 2_500_000
    page = view(tmp_path)
    answer = page.locator("article .answer p").first.inner_text()
    assert answer.startswith("It gets 1")
    assert "more characters]" in answer
    assert answer.endswith("end")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_only_a_small_part_of_the_file_is_read(tmp_path, monkeypatch):
    class Counting(io.FileIO):
        def readinto(self, buffer):
            read.append(super().readinto(buffer))
            return read[-1]

    read = []
    line = json.dumps({"format_version": 1} | episode(1.0))[1:]
    path = tmp_path / rollouts.FILE
    path.write_text("".join(f'{{"iter": {1 + n // 8}, {line}\n' for n in range(80_000)))
    monkeypatch.setattr(Path, "open", lambda path, _: io.BufferedReader(Counting(path)))
    assert len(episodes.groups(tmp_path)) == 5
    assert sum(read) < path.stat().st_size / 20


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"iter": 2, "format_ver', None),
        ("\0\0\0\n[]\n", None),
        ('{"iter": 2, "format_version": 2}\n', "newer mlxtune"),
        ('{"iter": 2, "format_version": 1}\n', "leaves out"),
    ],
)
def test_a_damaged_file_does_not_cost_the_report(cli, tmp_path, line, words):
    write_run(tmp_path, [[episode(1.0)]])
    with (tmp_path / rollouts.FILE).open("a") as file:
        file.write(line)
    code, _, said = cli("report", tmp_path)
    assert code == 0
    if words:
        assert words in said
    else:
        assert "It gets 1.0" in (tmp_path / "report.html").read_text("utf-8")


def test_figures_of_a_kind_share_a_chart(cli, tmp_path, view):
    names = ["reward", "reward_std", "turns", "calls", "failed_calls_share", "equal_share"]
    names += [f"rewards/{name}/{figure}" for name in "ab" for figure in ("mean", "std")]
    start, *steps = long_run(3)
    figures = dict.fromkeys([*names, "sampler_kl"], 0.5)
    lines = [start | {"objective": "grpo"}, *(step | {"metrics": figures} for step in steps)]
    tiny.write_jsonl(tmp_path / "metrics.jsonl", lines)
    assert cli("report", tmp_path)[0] == 0
    page = view(tmp_path)
    titles = page.locator("h2").all_inner_texts()
    assert titles.index("Gradient norm") == 6
    assert {"Reward", "Sampler KL"} <= set(titles)
    legend = page.get_by_label("Turns and calls").locator("text").all_text_contents()
    assert {"turns", "calls"} <= set(legend)


def test_a_run_without_the_file_shows_the_completions_of_its_events(cli, stored_copy, view):
    stored_copy("rollouts3")
    assert cli("report", "run")[0] == 0
    assert "Best, reward" in view(Path.cwd() / "run").get_by_label("Completions").inner_text()
