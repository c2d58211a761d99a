"""The report, as a browser shows it."""

import json
import math
import shutil
from pathlib import Path

import pytest

import mlxtune
from mlxtune import events
from mlxtune.output import metrics
from mlxtune.output.report.history import History
from tests import faults, tiny
from tests.training.test_preference import strings

pytestmark = pytest.mark.usefixtures("reports")

CHARTS = ["Loss", "Gradient norm", "Learning rate", "Memory", "Peak against batch length", "Speed"]


@pytest.mark.slow
def test_a_healthy_run_ends_with_its_report(train, config, view):
    train(steps_per_eval=2)
    page = view(config["adapter_path"])
    assert page.inner_text("h1") == "Healthy."
    assert page.locator("h2").all_inner_texts() == CHARTS
    assert all(chart.bounding_box()["height"] > 100 for chart in page.locator("svg").all())
    legend = page.get_by_label("Memory", exact=True).locator("text").all_text_contents()
    assert {"process", "peak", "floor", "cache", "budget"} <= set(legend)


@pytest.mark.slow
def test_a_leak_a_stop_and_a_resume_are_told(train, cli, config, view):
    kept, seen = [], []

    def leak(event):
        if event.event == "step":
            kept.append(faults.megabyte())
            if event.iter == 5:
                assert cli("report", config["adapter_path"])[0] == 0
                seen.append(view(config["adapter_path"]).inner_text("h1"))
            if event.iter == 14:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train([leak], iters=20)
    assert seen == ["Healthy so far."]
    verdict = view(config["adapter_path"]).inner_text("header")
    for words in ("live memory grew", "1.00 MB an iteration", "Keep Python numbers", "Ctrl-C"):
        assert words in verdict
    train(iters=20, resume=True)
    marks = view(config["adapter_path"]).get_by_label("Memory", exact=True).text_content()
    assert "alarm" in marks
    assert "resumed" in marks


@pytest.mark.slow
def test_names_stay_text(config, view, tmp_path):
    name = "<img src=x onerror=alert(1)> $a^$ {{7*7}} &amp;"
    model = shutil.copytree(config["model"], tmp_path / f"m {name}")
    folder = tmp_path / name
    settings = {
        "model": str(model),
        "adapter_path": str(folder),
        "objective": "orpo",
        "val_batches": 0,
    }

    def fail(event):
        if event.event == "step":
            raise ValueError("</p><script>alert(2)</script>")

    with pytest.raises(ValueError, match="script"):
        mlxtune.train(config | settings, [fail], train_data=strings(2), quiet=True)
    page = view(folder)
    assert page.inner_text("h1") == "The run stopped with an error."
    assert page.inner_text("body").count(name) == 2
    assert page.title().startswith(name)
    assert page.locator("img, script").count() == 0
    assert "Reward margin" in page.locator("h2").all_inner_texts()


HOSTILE = "</td></table><script>alert(1)</script><img src=x onerror=alert(2)> {{7*7}} &lt; $a^$"


@pytest.mark.slow
def test_samples_and_an_evaluation_lead_the_page_and_stay_text(train, cli, config, view, tmp_path):
    rows = [{"prompt": f"{n} {HOSTILE}", "completion": f"{HOSTILE}\x1b[2J"} for n in range(4)]
    data = tiny.write_jsonl(tmp_path / "<b>.jsonl", rows)
    train(data=data, valid_fraction=0.5, sample_prompts=1, sample_max_tokens=2, steps_per_eval=2)
    run = Path(config["adapter_path"])
    metrics.append(run / "metrics.jsonl", events.SampleAnswer(4, 2, "Hello", HOSTILE))
    code, out, _ = cli("eval", run, "--max-tokens", 2)
    assert code == 0
    assert "\x1b" not in out
    page = view(run)
    assert page.locator("h2").all_inner_texts() == ["Loss", "Samples", "Evaluation", *CHARTS[1:]]
    assert page.get_by_label("Samples").inner_text().count(HOSTILE) == 3
    page.get_by_text("Answers", exact=True).click()
    assert page.get_by_label("Evaluation").inner_text().count(HOSTILE) == 4
    assert "minus base" in page.get_by_label("Evaluation").inner_text()
    assert page.locator("img, script, section b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
def test_runs_share_a_page_with_the_settings_that_differ(train, cli, view, tmp_path):
    runs = [tmp_path / "_a", tmp_path / "<img src=x onerror=alert(1)>"]
    for run, rank in zip(runs, (2, 4), strict=True):
        train(adapter_path=str(run), rank=rank, sample_prompts=[HOSTILE], sample_max_tokens=1)
    assert cli("report", runs[0] / "best", runs[1])[1] == f"{runs[0] / 'comparison.html'}\n"
    page = view(runs[0], "comparison.html")
    cells = page.get_by_label("Settings that differ").locator("th, td").all_inner_texts()
    assert cells == ["Run", "lora_parameters.rank", "_a", "2", runs[1].name, "4"]
    assert all(run.name in page.get_by_label("Validation loss").text_content() for run in runs)
    assert HOSTILE in page.get_by_label("Samples").inner_text()
    assert page.locator("img, script").count() == 0


@pytest.mark.slow
def test_overfitting_is_told_apart_from_divergence(train, config, view, caplog):
    rows = {"train_data": tiny.texts(2), "valid_data": tiny.texts(4, seed=5)}
    train(
        **rows,
        iters=60,
        steps_per_eval=10,
        learning_rate=5e-3,
        lora_parameters={"keys": ["lm_head", "up_proj"]},
    )
    page = view(config["adapter_path"])
    assert page.inner_text("h1") == "The model is overfitting."
    assert caplog.text.count("The model is overfitting") == 1
    assert "use the one in its folder best" in page.inner_text("header")
    assert "diverged" not in page.inner_text("header") + caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "in_matrix"), [(3, 3), (300, 80)])
def test_a_classifiers_evaluation_is_small_and_stays_text(train, config, view, classes, in_matrix):
    labels = [f"<b>{n}</text>&amp;\x1b" for n in range(classes)]
    rows = [{"prompt": HOSTILE, "completion": label} for label in labels]
    train(data=None, train_data=[row | {"prompt": "a"} for row in rows], classes=labels, iters=1)
    run = Path(config["adapter_path"])
    without = (run / "report.html").stat().st_size

    mlxtune.evaluate(run, data=rows, rows=-1, quiet=True)

    page = view(run)
    section = page.get_by_label("Classes")
    names = section.locator("svg text[text-anchor=end]").all_text_contents()
    assert len(names) == in_matrix
    assert {*names} <= {label.replace("\x1b", "\\x1b") for label in labels}
    assert section.inner_text().count(HOSTILE) == min(10, classes - 1)
    assert "majority: <b>0" in page.get_by_label("Evaluation").inner_text()
    assert page.locator("img, script, section b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert (run / "report.html").stat().st_size - without < 150_000


def test_an_evaluation_of_the_first_format(cli, stored_copy, view):
    stored_copy("sweep1")
    [stored] = Path.cwd().glob("run/*/evaluation.json")
    assert cli("report", stored.parent)[0] == 0
    loss = json.loads(stored.read_text())["results"][1]["loss"]
    assert f"{loss:.3f}" in view(stored.parent).get_by_label("Evaluation").inner_text()
    stored.write_text("[]")
    code, _, said = cli("report", stored.parent)
    assert code == 0
    assert "Run mlxtune eval again" in said


def long_run(count):
    yield {"event": "start", "iter": 0, "iters": count, "model": "m", "trainable_parameters": 1}
    for done in range(1, count + 1):
        length = 9000 if done == 77_777 else 100 + done * 7919 % 900
        step = {"event": "step", "iter": done, "loss": 2 + math.sin(done), "learning_rate": 1e-4}
        step |= {"tokens": length, "seq_len": length, "seconds": 1, "peak_bytes": 10**6 * length}
        yield step | dict.fromkeys(("active_bytes", "cache_bytes", "process_bytes"), 10**8)


@pytest.mark.slow
def test_a_long_run_makes_a_small_page_that_keeps_its_spike(cli, tmp_path, view):
    tiny.write_jsonl(tmp_path / "metrics.jsonl", long_run(100_000))
    assert cli("report", tmp_path)[0] == 0
    assert (tmp_path / "report.html").stat().st_size < 10**6
    page = view(tmp_path)
    assert "9.00 GB in iteration 77,777" in page.inner_text("header")
    assert "8 GB" in page.get_by_label("Memory", exact=True).text_content()


def test_a_run_of_the_first_format(cli, tmp_path, view):
    run = shutil.copytree("tests/stored/v1/run", tmp_path / "run")
    assert cli("report", run)[0] == 0
    assert view(run).locator("h2").all_inner_texts() == CHARTS


def test_files_that_are_torn_broken_or_missing(cli, tmp_path):
    path = tmp_path / "metrics.jsonl"
    text = "".join(json.dumps(event) + "\n" for event in long_run(3))
    assert cli("report", tmp_path)[0] == 2
    pages = set()
    for content in (text, text + '{"event": "st', "\ufeff" + text.replace("\n", "\r\n\r\n")):
        path.write_text(content)
        assert cli("report", tmp_path)[0] == 0
        pages.add((tmp_path / "report.html").read_text())
    assert len(pages) == 1
    for content in ("", text.replace("100000000", "null").replace('"loss"', '"x"')):
        path.write_text(content)
        assert cli("report", tmp_path)[0] == 0
    for content, line in (
        (text + '{"event": "start", "iter": 0, "format_version": 9}\n', 5),
        ("no\n[]\n", 1),
    ):
        path.write_text(content)
        code, _, said = cli("report", tmp_path)
        assert code == 2
        assert f"metrics.jsonl:{line}: " in said


def test_damaged_lines_are_named_and_left_out(cli, tmp_path):
    lines = [json.dumps(event) for event in long_run(3)]
    lines[2:2] = ['{"event": "st', "\0" * 40, "[]", '{"event": "step", "iter": 1, "loss": "a"}']
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    code, _, said = cli("report", tmp_path)
    assert code == 0
    assert f"4 damaged lines ({tmp_path}/metrics.jsonl:3, 4, 5, 6)" in said
    assert History.read(tmp_path).steps["iter"].tolist() == [1, 2, 3]


def test_a_torn_line_spoils_no_later_event_and_a_resume_removes_it(tmp_path):
    path = Path(tiny.write_jsonl(tmp_path / "metrics.jsonl", long_run(3)))
    whole = path.read_text()
    path.write_text(whole + '{"event": "st')
    metrics.append(path, events.Stop(4, "The disk is full.", False))
    assert History.read(tmp_path).of("stop")[0]["reason"] == "The disk is full."
    metrics.rewind(path, 3, set())
    assert path.read_text() == whole


def test_a_folder_that_is_gone_is_not_taken_for_a_full_disk(tmp_path):
    with pytest.raises(mlxtune.MlxtuneError, match="folder is still there"):
        metrics.append(tmp_path / "gone" / "metrics.jsonl", events.End(1))
