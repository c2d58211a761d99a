"""`mlxtune data`: exactly what will be trained on. No weights are loaded."""

import argparse
import hashlib
import itertools
import json
import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.config.remembered import remembered
from mlxtune.config.sources import with_default_data
from mlxtune.data.cases import Case
from mlxtune.data.classes import doubts, find_classes, labelled_rows, labels_of
from mlxtune.data.encode.forms import SIDES
from mlxtune.data.encode.labels import quoted
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.order import Epochs
from mlxtune.data.sets import RowSet
from mlxtune.data.splits import Splits, load_splits
from mlxtune.data.stream import Stream
from mlxtune.data.summary import Summary
from mlxtune.drafting.survey import Survey
from mlxtune.errors import format_list
from mlxtune.image_tokens import images_in, is_image
from mlxtune.model.files import ModelFiles
from mlxtune.rows import Example, Row
from mlxtune.text import count, printable, table

_HISTOGRAM_BINS = 8
_LONGEST_BAR = 40
_SHOWN_ORIGINS = 5
_LONGEST_PIECE = 600


def run(arguments: argparse.Namespace, config: Config) -> None:
    config = remembered(config)
    if arguments.jsonl:
        _print_jsonl(config)
    else:
        report = _Report(_load(config, gives_notes=False))
        report.print(arguments.samples)
        report.print_classes(config)


def _print_jsonl(config: Config) -> None:
    """Print each training row's tokens, as a JSON object on a line of its own."""
    data = _load(config)
    for feed in data.train.feeds:
        for row in _in_file_order(feed):
            sides = [_as_json(example, data.encoder) for example in row.examples]
            record = sides[0] if len(sides) == 1 else dict(zip(SIDES, sides, strict=True))
            print(json.dumps(record))
    data.report_streams()


class _Report:
    """Prints the counts of every set, and the first few training rows."""

    def __init__(self, data: Splits) -> None:
        self._data = data
        self._encoder = data.encoder
        self._console = Console(soft_wrap=True)

    def print(self, samples: int) -> None:
        self._print_training_sets(samples)
        self._print_scored_sets("Validation", self._data.valid.sets)
        self._print_scored_sets("Test", self._data.test.sets)

    def print_classes(self, config: Config) -> None:
        """Count the rows of each class, also if the answers only look like labels."""
        data = self._data
        classes = self._encoder.classes
        if not data.training_parts or not (classes or _answers_look_like_labels(config, data)):
            return
        if not classes:
            self._say("The answers look like labels. To train a classifier, set classes: auto.")
            classes = find_classes(data.training_parts, self._encoder, known=())
        rows = list(labelled_rows(data.training_parts, self._encoder))
        training = _count_classes(data.train.sets)
        if config.streaming:
            training = Counter(row.label for row in rows) - _count_classes(data.held_out)
        counts = {
            "Training": training,
            "Validation": _count_classes(data.valid.sets),
            "Test": _count_classes(data.test.sets),
        }
        counts = {title: each for title, each in counts.items() if each}
        lines = [["Class", *counts]]
        for label in sorted(classes, key=lambda label: -training[label]):
            shown = label if label == label.strip() else quoted(label)
            lines.append([shown, *(f"{each[label]:,}" for each in counts.values())])
        self._say(f"Rows in each of the {len(classes):,} classes:")
        self._say(textwrap.indent(table(lines), "  "))
        for note in doubts(rows, classes).values():
            self._say(f"\n{note}")

    def _print_training_sets(self, samples: int) -> None:
        data = self._data
        validation_digests = {_digest(row) for rows in data.valid.sets for row in rows}
        total_weight = sum(source.weight for source in data.sources)
        for source, feed in zip(data.sources, data.train.feeds, strict=False):
            tally = _Tally(_in_file_order(feed), validation_digests, samples)
            summary = feed.summary if isinstance(feed, Stream) else feed.rows.store.summary
            heading = f"Training: {format_list([part.name for part in source.parts['train']])}"
            if len(data.sources) > 1:
                heading += f" ({source.weight / total_weight:.0%} of the rows drawn)"
            self._say(heading)
            self._say("\n".join(tally.lines(summary, self._encoder)))
            if validation_digests:
                line = f"  Rows also in the validation set: {tally.shared:,}"
                if tally.shared:
                    line += f" ({format_list(tally.shared_origins, total=tally.shared)})"
                self._say(line)
            for row in tally.samples:
                self._print_row(row)
            self._say("")

    def _print_row(self, row: Row) -> None:
        self._say(f"\n{row.origin}, with trained tokens \u27e6like this\u27e7:")
        for name, side in zip(SIDES, row.examples, strict=False):
            label = f"{name.capitalize()}: " if len(row.examples) > 1 else ""
            self._console.print(Text(label, "bold"), _marked(side, self._encoder.tokenizer), sep="")
        if row.for_teacher:
            marked = _marked(row.for_teacher.examples[0], self._encoder.tokenizer)
            self._console.print(Text("The teacher reads: ", "bold"), marked, sep="")
        if row.case:
            line = "The model writes what follows."
            expected = Case.of(row).expected
            if expected:
                line += f" Expected: {expected}"
            self._say(line)
        if self._encoder.objective.has_labels:
            self._say(f"This answer is {'good' if row.examples[0].extras['label'] else 'bad'}.")
        if row.scores_prompt:
            self._say("This objective also learns the chosen side's prompt.")

    def _print_scored_sets(self, title: str, sets: Iterable[RowSet]) -> None:
        for rows in sets:
            if len(rows) == 0:
                continue
            names = format_list([part.name for part in rows.store.parts])
            is_whole = rows.chosen is None and len(rows) == rows.store.summary.counts["rows"]
            self._say(f"{title}: {names}" if is_whole else f"{title}: held out of {names}")
            summary = rows.store.summary if is_whole else None
            tally = _Tally(rows, validation_digests=set(), samples=0)
            self._say("\n".join(tally.lines(summary, self._encoder)) + "\n")

    def _say(self, text: str) -> None:
        self._console.print(Text(printable(text)))


class _Tally:
    """The counts from one pass over some rows, and the first few of them as `samples`.

    `shared` counts the rows that are in the validation set too.
    """

    def __init__(self, rows: Iterable[Row], validation_digests: set[bytes], samples: int) -> None:
        self.samples: list[Row] = []
        self.shared = 0
        self.shared_origins: list[str] = []
        self._lengths: Counter[int] = Counter()
        self._tokens = 0
        self._trained_tokens = 0
        self._image_tokens = 0
        self._images: set[int] = set()
        self._rows_with_images = 0
        for row in rows:
            self._count(row)
            if len(self.samples) < samples:
                self.samples.append(row)
            if validation_digests and _digest(row) in validation_digests:
                self.shared += 1
                if self.shared <= _SHOWN_ORIGINS:
                    self.shared_origins.append(row.origin)

    def _count(self, row: Row) -> None:
        self._lengths[row.length] += 1
        self._tokens += sum(len(side.tokens) for side in row.examples)
        self._trained_tokens += row.targets
        self._image_tokens += sum(int(is_image(side.tokens).sum()) for side in row.examples)
        images = [image for side in row.examples for image in images_in(side.tokens)]
        if images:
            self._images.update(images)
            self._rows_with_images += 1

    def lines(self, summary: Summary | None, encoder: Encoder) -> Iterator[str]:
        """Describe the rows. A `summary` adds what happened to them as they were tokenized."""
        rows = self._lengths.total()
        if encoder.objective.completions_per_prompt:
            yield f"  {rows:,} prompts, {self._tokens:,} tokens. Completions are sampled."
        else:
            yield (
                f"  {rows:,} rows, {self._tokens:,} tokens, of which {self._trained_tokens:,}"
                f" ({self._trained_tokens / max(1, self._tokens):.0%}) are trained"
            )
        registry = encoder.model.image_registry if self._images else None
        if registry:
            yield self._about_images(
                [registry.pictures[image].layout.count for image in self._images]
            )
        if summary:
            yield from _summary_lines(summary, encoder.limit)
            for note in summary.about_counts(encoder.limit):
                notices.warn("row-counts", note)
        if self._lengths:
            yield "  Tokens in a row:"
            yield from self._histogram()

    def _about_images(self, tokens_by_image: list[int]) -> str:
        fewest, most = min(tokens_by_image), max(tokens_by_image)
        each = f"{fewest:,} to {most:,}" if fewest < most else f"{most:,}"
        return (
            f"  Images: {len(self._images):,} different ones in"
            f" {count(self._rows_with_images, 'row')}, of {each} tokens each. They are"
            f" {self._image_tokens / self._tokens:.0%} of all tokens."
        )

    def _histogram(self) -> Iterator[str]:
        shortest, longest = min(self._lengths), max(self._lengths)
        width = math.ceil((longest - shortest + 1) / _HISTOGRAM_BINS)
        bins: Counter[int] = Counter()
        for length, rows in self._lengths.items():
            bins[(length - shortest) // width] += rows
        for number, start in enumerate(range(shortest, longest + 1, width)):
            end = min(longest, start + width - 1)
            bar = "\u2588" * math.ceil(_LONGEST_BAR * bins[number] / max(bins.values()))
            yield f"  {start:>8,} to {end:<8,}{bar} {bins[number]:,}"


def _answers_look_like_labels(config: Config, data: Splits) -> bool:
    """Tell whether each row is a prompt and a completion, and the completions are a few words."""
    forms = {form for rows in data.train.sets for form in rows.store.summary.forms}
    if config.method.rows != "examples" or forms != {"prompt/completion"}:
        return False
    survey = Survey.of_sources(data.sources)
    return config.completion_feature in survey and survey[config.completion_feature].has_classes


def _count_classes(sets: Iterable[RowSet]) -> Counter[str]:
    return Counter(label for rows in sets for label in labels_of(rows))


def _summary_lines(summary: Summary, limit: int) -> Iterator[str]:
    counts = summary.counts
    yield "  Formats: " + ", ".join(f"{form} ({rows:,})" for form, rows in summary.forms.items())
    lost = f", losing {counts['tokens_lost']:,} tokens" if counts["cut"] else ""
    yield f"  Rows cut to {limit:,} tokens: {counts['cut']:,}{lost}"
    yield f"  Rows skipped, with nothing to learn: {counts['skipped'] + counts['alike']:,}"
    for note in summary.about_rows().values():
        yield f"  {note}"


def _as_json(example: Example, encoder: Encoder) -> dict[str, list[float]]:
    trained = example.weights != 0
    fields = {
        "tokens": encoder.images.with_placeholders(example.tokens),
        "trained": trained.astype(int),
    }
    if (example.weights != trained).any():
        fields["weights"] = example.weights
    fields |= example.extras
    return {name: values.tolist() for name, values in fields.items()}


def _load(config: Config, gives_notes: bool = True) -> Splits:
    config = with_default_data(config)
    files = ModelFiles.base_of(config).as_asked(config)
    return load_splits(config, files, gives_notes=gives_notes)


def _in_file_order(feed: Epochs | Stream) -> Iterable[Row]:
    if isinstance(feed, Epochs):
        return feed.rows
    return (row for _, row in feed.in_file_order(feed.summary))


def _digest(row: Row) -> bytes:
    """Return a short hash of a row's tokens, by which equal rows are found."""
    tokens = b"".join(side.tokens.tobytes() for side in row.examples)
    return hashlib.blake2b(tokens, digest_size=12).digest()


def _decoded(tokens: np.ndarray, tokenizer: Any) -> str:
    """Decode tokens, with a count in place of each image's."""
    pieces = np.split(tokens, np.flatnonzero(np.diff(is_image(tokens))) + 1)
    return "".join(
        f"[{len(piece):,} image tokens]"
        if is_image(piece).any()
        else tokenizer.decode(piece.tolist())
        for piece in pieces
    )


def _marked(example: Example, tokenizer: Any) -> Text:
    """Return an example's text, with the trained pieces in brackets and long ones shortened."""
    text = Text()
    before = ""
    edges = [0, *(np.flatnonzero(np.diff(example.weights != 0)) + 1), len(example.tokens)]
    for start, stop in itertools.pairwise(edges):
        # Decoding a piece alone would lose the space that it starts with.
        decoded = _decoded(example.tokens[:stop], tokenizer)
        piece = decoded[len(before.rstrip("\ufffd")) :]
        before = decoded
        if len(piece) > _LONGEST_PIECE:
            half = _LONGEST_PIECE // 2
            piece = f"{piece[:half]} [{len(piece) - 2 * half:,} more characters] {piece[-half:]}"
        if example.weights[start]:
            text.append(f"\u27e6{printable(piece)}\u27e7", "green")
        else:
            text.append(printable(piece), "dim")
    return text
