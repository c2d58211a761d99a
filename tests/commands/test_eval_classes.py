"""`eval` of a classifier, against scikit-learn, and `mlxtune.evaluate`."""

import csv
import json
import shutil
from collections import Counter

import datasets
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn
from sklearn.dummy import DummyClassifier

import mlxtune
from mlxtune.data.held_out import ledger_at
from mlxtune.evaluation.classes import MacroF1
from mlxtune.evaluation.uncertainty import difference_of_shares
from tests import tiny

SOUNDS = {"cat": "meow", "dog": "woof", "cow": "moo", "owl": "hoot"}


def animal_rows(count, start=0):
    """Half are cats, and every seventh row has the cat's label whatever its animal."""
    animals = ["cat", "dog", "cat", "cow", "cat", "owl"]
    rows = [(n, animals[n % 6]) for n in range(start, start + count)]
    return [
        {"prompt": f"{n} {animal}", "completion": SOUNDS[animal if n % 7 else "cat"]}
        for n, animal in rows
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, one_block):
    """The result of a classifier's run on rows from Python."""
    settings = {
        "model": one_block,
        "adapter_path": str(tmp_path_factory.mktemp("classifier") / "run"),
        "classes": [*SOUNDS.values(), "never"],
        "lora_parameters": {"keys": ["lm_head", "v_proj", "o_proj"], "scale": 5},
        "num_layers": 1,
        "train_on": "assistant",
        "valid_fraction": 0.2,
        "iters": 60,
        "learning_rate": 2e-2,
    }
    return mlxtune.train(settings, train_data=animal_rows(60), quiet=True)


@pytest.fixture
def new_rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "new.jsonl", animal_rows(30, start=100))


def macro_f1(expected, predicted):
    return sklearn.f1_score(expected, predicted, average="macro", zero_division=0)


# No row expects e, and none is predicted as a.
PAIRS = st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("bcde")), min_size=2)


@given(PAIRS)
def test_the_figures_are_those_of_scikit_learn(pairs):
    expected, predicted = zip(*pairs, strict=True)
    report = sklearn.classification_report(expected, predicted, output_dict=True, zero_division=0)

    figure = MacroF1(expected, predicted)

    assert figure.mean == pytest.approx(macro_f1(expected, predicted))
    assert figure.by_class().keys() == {*expected, *predicted}
    for label, own in figure.by_class().items():
        found = [own["precision"], own["recall"], own["f1"], own["support"]]
        assert found == pytest.approx(list(report[label].values()))


@given(PAIRS)
def test_a_rows_influence_is_what_leaving_it_out_changes(pairs):
    rows = len(pairs)
    others = [zip(*pairs[:n], *pairs[n + 1 :], strict=True) for n in range(rows)]
    left_out = np.array([macro_f1(*labels) for labels in others])

    influence = MacroF1(*zip(*pairs, strict=True)).influence

    assert influence == pytest.approx((left_out.mean() - left_out) * (rows - 1) / rows)


@pytest.mark.slow
def test_the_interval_of_macro_f1_mostly_has_the_true_difference():
    random = np.random.default_rng(0)

    def draw(rows):
        expected = random.choice(5, rows, p=[0.4, 0.25, 0.15, 0.1, 0.1])
        guesses = random.integers(5, size=(2, rows))
        after, before = np.where(random.random(rows) < [[0.7], [0.5]], expected, guesses)
        return [MacroF1(expected.tolist(), each.tolist()) for each in (after, before)]

    after, before = draw(100_000)
    truth = after.mean - before.mean
    intervals = [difference_of_shares(*draw(200), rows=200) for _ in range(300)]

    covered = [each["low"] <= truth <= each["high"] for each in intervals]
    assert 0.92 <= np.mean(covered) <= 0.99


def test_eval_gives_a_classifiers_figures(cli, trained, new_rows):
    code, out, _ = cli("eval", trained.adapter_path, "--data", new_rows, "--json")

    assert code == 0
    result = json.loads(out)
    expected = [row["expected"] for row in result["answers"]]
    for number, entry in enumerate(result["results"]):
        predicted = [row["answers"][number] for row in result["answers"]]
        labels = list(entry["classes"])
        assert {*predicted} <= {*SOUNDS.values(), "never"}
        assert entry["metrics"] == pytest.approx(
            {
                "exact": sklearn.accuracy_score(expected, predicted),
                "macro_f1": macro_f1(expected, predicted),
            }
        )
        matrix = [[entry["confusion"].get(a, {}).get(b, 0) for b in labels] for a in labels]
        assert matrix == sklearn.confusion_matrix(expected, predicted, labels=labels).tolist()
        wrong = [
            (row["probabilities"][number], row["row"], row["prompt"])
            for row in result["answers"]
            if row["answers"][number] != row["expected"]
        ]
        listed = [(row["probability"], row["row"], row["prompt"]) for row in entry["wrong"]]
        assert listed == sorted(wrong, reverse=True) != []
    always = DummyClassifier(strategy="most_frequent").fit(expected, expected).predict(expected)
    assert result["majority"]["label"] == always[0] == "meow"
    assert result["majority"]["metrics"] == pytest.approx(
        {"exact": sklearn.accuracy_score(expected, always), "macro_f1": macro_f1(expected, always)}
    )
    base, run = (entry["metrics"]["macro_f1"] for entry in result["results"])
    change = result["results"][1]["against_base"]["macro_f1"]
    assert change["low"] < change["mean"] == pytest.approx(run - base)
    assert result["classes_without_rows"] == 1


def test_eval_chooses_what_predict_does(trained):
    rows = animal_rows(12, start=100)

    answers = mlxtune.evaluate(trained, data=rows, quiet=True)["answers"]

    predicted = {row["prompt"]: row for row in mlxtune.load(trained.adapter_path).predict(rows)}
    for row in answers:
        assert row["answers"][1] == predicted[row["prompt"]]["prediction"]
        probability = predicted[row["prompt"]]["probability"]
        assert row["probabilities"][1] == pytest.approx(probability, rel=1e-4)


def test_the_terminal_shows_the_matrix_and_the_wrong_rows_as_text(cli, trained, tmp_path):
    rows = [{"prompt": "a cat\x1b[2J\nmeow", "completion": label} for label in SOUNDS.values()]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)

    code, out, _ = cli("eval", trained.adapter_path, "--data", data)

    assert code == 0
    assert "majority: hoot" in out
    assert "expected \\ predicted" in out
    assert "got 3 rows wrong" in out
    assert out.count("a cat\\x1b[2J\\nmeow") == 3
    assert "\x1b" not in out


def test_the_rows_cover_every_class_if_there_are_enough(trained):
    rows = [{"prompt": f"{n} kitten", "completion": "meow"} for n in range(300)]
    rows += [{"prompt": f"one {label}", "completion": label} for label in ("woof", "moo", "hoot")]

    result = mlxtune.evaluate(trained, data=rows, rows=6, quiet=True)
    too_few = mlxtune.evaluate(trained, data=rows, rows=3, quiet=True)

    counts = Counter(row["expected"] for row in result["answers"])
    assert counts == {"meow": 3, "woof": 1, "moo": 1, "hoot": 1}
    assert (result["rows"], result["rows_available"], result["rows_for_coverage"]) == (6, 303, 3)
    assert {row["row"] for row in result["results"][1]["worst"]} <= {
        row["row"] for row in result["answers"]
    }
    assert (too_few["rows_for_coverage"], too_few["classes_without_rows"]) == (0, 4)


def test_evaluate_returns_what_the_command_prints(cli, taught, tmp_path, capsys):
    run = shutil.copytree(taught["adapter_path"], tmp_path / "run")

    result = mlxtune.evaluate(run, rows=4, max_tokens=8, quiet=True)

    assert capsys.readouterr() == ("", "")
    assert json.loads((run / "evaluation.json").read_text())["results"] == result["results"]
    assert result == json.loads(cli("eval", run, "--rows", 4, "--max-tokens", 8, "--json")[1])
    assert "classes" not in result["results"][1]


@pytest.mark.parametrize("convert", [list, iter, pandas.DataFrame, datasets.Dataset.from_list])
def test_rows_from_python_score_as_those_of_a_file(trained, tmp_path, convert):
    rows = animal_rows(8, start=100)
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])

    found = mlxtune.evaluate(trained, data=convert(rows), quiet=True)

    expected = mlxtune.evaluate(trained, data=tmp_path / "rows.csv", quiet=True)
    for key in ("loss", "metrics", "classes"):
        assert found["results"][1][key] == expected["results"][1][key]


@pytest.mark.parametrize("data", [None, animal_rows(60)])
def test_a_run_on_rows_from_python_is_scored_on_those_it_held_out(trained, data):
    result = mlxtune.evaluate(trained, data=data, quiet=True)

    assert result["rows"] == len(ledger_at(str(trained.adapter_path)).held_out) < 20
    assert result["results"][1]["loss"] == pytest.approx(trained.valid_loss, rel=1e-4)


def test_a_run_that_has_no_rows_says_what_to_pass(trained, tmp_path):
    without_rows = shutil.ignore_patterns("validation_rows.jsonl")
    run = shutil.copytree(trained.adapter_path, tmp_path / "run", ignore=without_rows)

    with pytest.raises(mlxtune.InputError, match=r"evaluate\(run, data=rows\)"):
        mlxtune.evaluate(run, quiet=True)


def test_metrics_may_be_functions_and_each_keeps_a_column(trained, new_rows):
    def macro_f1(completions, expected):
        return [answer == label for answer, label in zip(completions, expected, strict=True)]

    constants = [lambda prompts, value=value: [value] * len(prompts) for value in (1, 2, 3)]

    result = mlxtune.evaluate(trained, data=new_rows, metrics=[macro_f1, *constants], quiet=True)

    figures = result["results"][1]["metrics"]
    assert figures["macro_f1_metric"] == figures["exact"] != figures["macro_f1"]
    assert [value for name, value in figures.items() if "lambda" in name] == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": 0}, "rows is 0"),
        ({"rows": "all"}, "rows is 'all'"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"data": []}, "data has no rows"),
        ({"data": 3}, "data should be a list"),
        ({"data": [{"other": "a"}]}, r"data\[0\]"),
        ({"metrics": "macro_f1"}, "macro_f1 is for classifiers"),
        ({"metrics": [3]}, "A metric should be"),
        ({"metrics": 3}, "A metric should be"),
        ({"classes": "auto"}, "not trained as a classifier"),
        ({"memory_budgt": "1GB"}, "memory_budget"),
    ],
)
def test_a_wrong_argument_is_named(taught, arguments, message):
    with pytest.raises(mlxtune.InputError, match=message):
        mlxtune.evaluate(taught["adapter_path"], quiet=True, **arguments)


@pytest.mark.parametrize("runs", [[], [["a", "b"]]])
def test_runs_are_passed_one_by_one(runs):
    with pytest.raises(mlxtune.InputError, match=r'as in evaluate\("'):
        mlxtune.evaluate(*runs)
