"""A classifier from ten rows of each class, against logistic regression on character n-grams.

The data is banking77, by Casanueva and others (2020), under CC BY 4.0.
"""

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline

from benchmarks.learning.first_config import init_and_train
from benchmarks.support import targets
from benchmarks.support.datasets import public_data
from benchmarks.support.models import SMOL_INSTRUCT
from benchmarks.support.processes import mlxtune_command, mlxtune_eval

TRAINING_ROWS = 10  # Of each class, as the next two are.
TUNING_ROWS = 5
TEST_ROWS = 13


def splits():
    """Return rows to train on, other training rows to choose settings by, and test rows."""

    def shuffled_classes(name):
        rows = pd.read_csv(public_data("banking77") / name)
        return rows.sample(frac=1, random_state=0).groupby("category")

    training = shuffled_classes("train.csv")
    test = shuffled_classes("test.csv").head(TEST_ROWS)
    return training.head(TRAINING_ROWS), training.tail(TUNING_ROWS), test


def best_regression(training, tuning):
    """Fit the baseline with several n-grams and penalties, and return the best on `tuning`."""
    candidates = [
        make_pipeline(
            TfidfVectorizer(analyzer="char_wb", ngram_range=sizes, sublinear_tf=True),
            LogisticRegression(C=inverse_penalty, max_iter=1000),
        ).fit(training.text, training.category)
        for sizes in ((2, 4), (2, 5))
        for inverse_penalty in (1, 10, 100)
    ]
    return max(candidates, key=lambda each: each.score(tuning.text, tuning.category))


def main(scratch):
    training, tuning, test = splits()
    training.to_csv(scratch / "train.csv", index=False)
    test.to_csv(scratch / "test.csv", index=False)
    run = scratch / "run"
    init_and_train(SMOL_INSTRUCT, scratch / "train.csv", run)
    mlxtune_command("predict", run, "--data", scratch / "test.csv", "--output", scratch / "out.csv")
    ours = pd.read_csv(scratch / "out.csv").prediction.to_numpy()
    theirs = best_regression(training, tuning).predict(test.text)

    truth = test.category.to_numpy()
    for name, predictions in {"mlxtune": ours, "logistic regression": theirs}.items():
        targets.figure(f"{name}: accuracy on {len(test):,} rows", (predictions == truth).mean())
        targets.figure(f"{name}: macro F1", f1_score(truth, predictions, average="macro"))
    lead = (ours == truth).astype(int) - (theirs == truth)
    targets.at_least("our lead in accuracy", lead.mean(), 1 / len(test))
    targets.figure("its 95% margin", 1.96 * lead.std(ddof=1) / len(test) ** 0.5)

    one_of_each = ~test.category.duplicated().to_numpy()
    test[one_of_each].to_csv(scratch / "few.csv", index=False)
    _, result = mlxtune_eval(run, "--data", scratch / "few.csv", "--rows", -1)["results"]
    expected = f1_score(truth[one_of_each], ours[one_of_each], average="macro")
    error = abs(result["metrics"]["macro_f1"] - expected)
    targets.at_most("eval's macro F1, against scikit-learn's", error, 1e-9)
