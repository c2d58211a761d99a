"""Read the runs that are to be compared, and choose the rows that all of them are scored on."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxtune import errors, notices
from mlxtune.config import Config, DataSettings
from mlxtune.config.named_code import refuse_unnamed_code, with_only_named_code
from mlxtune.config.objectives import OBJECTIVE_SETTINGS, SELF
from mlxtune.config.stored import same_place
from mlxtune.data.classes import labels_of
from mlxtune.data.held_out import ledger_at, unseen_by
from mlxtune.data.order import EvaluationBatches
from mlxtune.data.sets import RowSet
from mlxtune.data.splits import Splits, TrainerInputs, load_held_out, load_splits
from mlxtune.errors import InputError
from mlxtune.model.adapter_files import read_config
from mlxtune.model.files import ModelFiles
from mlxtune.session.inference import settings_for_use

# Losses compare only if all runs are scored as the first one is. Each keeps its own template.
_OF_THE_FIRST_RUN = {*DataSettings.model_fields, "objective", "beta", "seed", "batch_size"}
_OF_THE_FIRST_RUN |= OBJECTIVE_SETTINGS
_OF_THE_FIRST_RUN -= {"chat_template", "chat_template_kwargs", "system_prompt"}

_Place = tuple[RowSet, int]


@dataclass(frozen=True)
class Candidate:
    """A model to be measured, with the rows as its own tokenizer and chat template encode them.

    `rows_for_coverage` were not drawn at random, but taken so that their class has a row.
    """

    name: str
    config: Config
    files: ModelFiles
    data: Splits
    rows_for_coverage: int = 0


def load_candidates(
    names: Sequence[str],
    given: Config,
    most: int,
    records: Sequence[Any] | None,
    passed: Sequence[str],
) -> list[Candidate]:
    """Read each run's settings, and encode up to `most` rows for it.

    They come from a program's `records`, or else from what the first run has held out. `passed`
    names the arguments in which the program has passed tools or an environment.
    """
    configs = []
    for name in names:
        config = settings_for_use(name, given)
        refuse_unnamed_code(config, given, passed)
        of_rewards = {"rewards"} & {*config.run_record.passed_from_python}
        configs.append(with_only_named_code(config, given, [*passed, *of_rewards]))
    as_trained = {
        name: read_config(Path(config.adapter_path))
        for name, config in zip(names, configs, strict=True)
    }
    if records is None and not configs[0].names_data:
        raise _no_data(names[0])
    if configs[0].is_classifier and not configs[0].classes:
        raise InputError(
            f"classes is auto, but {names[0]} was not trained as a classifier. List its labels in"
            " classes."
        )
    shared = {key: getattr(configs[0], key) for key in _OF_THE_FIRST_RUN}

    def load(name: str, config: Config) -> Candidate:
        config = config.model_copy(update=shared)
        files = ModelFiles.of(config)
        if records is None:
            data = load_held_out(config, files, as_trained, most)
        else:
            data = _load_records(records, config, files, as_trained, most)
        candidate = Candidate(name, config, files, data)
        return _covering(candidate, config.classes) if config.classes else candidate

    first = load(names[0], configs[0])
    if _teacher_is_the_base(first):
        notices.warn(
            "loss-without-teacher",
            "No row has a teacher_context, so the loss is the cross-entropy of the rows' answers,"
            " and not the divergence from the teacher.",
        )
        shared |= {"objective": "sft", "teacher": None}
        first = load(names[0], configs[0])
    runs = [first]
    for name, config in zip(names[1:], configs[1:], strict=True):
        runs.append(load(name, config))
        _check_is_comparable(runs[-1], first)
    return runs


def _teacher_is_the_base(run: Candidate) -> bool:
    """Tell whether `teacher: self` has no context, so that all learning would count as a loss."""
    has_contexts = any(rows.store.summary.longest_for_teacher for rows in run.data.test.sets)
    return run.config.teacher == SELF and not run.config.on_policy and not has_contexts


def _no_data(run: str) -> InputError:
    if errors.on_command_line:
        return InputError(f"{run} does not name its data. Name rows to score in --data.")
    return InputError(
        f"{run} does not name its data, and has kept no validation rows. Pass rows to score,"
        " as in evaluate(run, data=rows). Those that it has trained on are left out."
    )


def _load_records(
    records: Sequence[Any], config: Config, files: ModelFiles, runs: Mapping[str, Config], most: int
) -> Splits:
    """Make a test set of a program's records, less those that any of the `runs` has trained on."""
    only_a_test = {"test": True, "valid_fraction": 0, "data": (), "hf_dataset": None}
    data = load_splits(
        config.model_copy(update=only_a_test), files, TrainerInputs({"test": records})
    )
    ledgers = {}
    for place in runs:
        if ledger := ledger_at(place):
            ledgers[place] = ledger
        else:
            notices.warn(
                "rows-not-compared",
                f"{place} has no list of the rows that it trained on, so none are left out.",
            )
    sets, was_trained = unseen_by(list(data.test.sets), ledgers)
    test = EvaluationBatches(sets, config.batch_size, most, config.seed)
    return replace(data, test=test, was_trained=was_trained)


def _covering(candidate: Candidate, classes: Sequence[str]) -> Candidate:
    """Give each class that the draw has missed a row, in place of one of the largest class.

    The draw stays as it is if it has fewer rows than there are classes.
    """
    config, test = candidate.config, candidate.data.test
    drawn = list(test.drawn)
    if not len(classes) <= len(drawn) < sum(map(len, test.sets)):
        return candidate
    labels = {id(rows): labels_of(rows) for rows in test.sets}

    def label_at(place: _Place) -> str:
        rows, index = place
        return labels[id(rows)][index]

    by_class = defaultdict[str, list[int]](list)  # The numbers of the drawn rows.
    for number, place in enumerate(drawn):
        by_class[label_at(place)].append(number)
    swapped = 0
    for place in EvaluationBatches(test.sets, size=1, limit=-1, seed=config.seed).drawn:
        if label_at(place) not in by_class:
            number = max(by_class.values(), key=len).pop()
            drawn[number] = place
            by_class[label_at(place)].append(number)
            swapped += 1
    data = replace(candidate.data, test=_with_rows(test, drawn))
    return replace(candidate, data=data, rows_for_coverage=swapped)


def _with_rows(test: EvaluationBatches, drawn: list[_Place]) -> EvaluationBatches:
    """Return batches of other rows from the same sets."""
    changed = copy.copy(test)
    changed.drawn = drawn
    changed.places = sorted(drawn, key=lambda place: place[0].size(place[1]), reverse=True)
    changed.tokens = sum(rows.size(index) for rows, index in drawn)
    return changed


def _check_is_comparable(later: Candidate, first: Candidate) -> None:
    if _origins(later.data) != _origins(first.data):
        raise InputError(
            f"{later.name} cannot score the same rows as {first.name}, because its tokenizer or"
            " template leaves out others. Raise --max-seq-length, or evaluate the two separately."
        )
    if not same_place(later.files.name, first.files.name):
        notices.warn(
            "base-differs",
            f"{later.name} has another base model, {later.files.name}. Losses compare only under"
            " the same tokenizer.",
        )


def _origins(data: Splits) -> list[str]:
    return [rows.origin(index) for rows, index in data.test.drawn]
