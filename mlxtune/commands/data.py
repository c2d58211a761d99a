"""`mlxtune data`: exactly what will be trained on. No weights are loaded."""

import argparse
import hashlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from mlxtune.config import Config
from mlxtune.config.remembered import remembered
from mlxtune.config.sources import with_default_data
from mlxtune.data.cases import Case
from mlxtune.data.encode.forms import SIDES
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.order import Epochs
from mlxtune.data.splits import Splits, load_splits
from mlxtune.data.stream import Stream
from mlxtune.data.summary import Summary
from mlxtune.errors import format_list
from mlxtune.image_tokens import images_in, is_image
from mlxtune.model.files import ModelFiles
from mlxtune.rows import Example, Row
from mlxtune.text import count, printable

log = logging.getLogger(__name__)

_BINS, _BAR = 8, 40
_LONGEST_PIECE = 600


def run(arguments: argparse.Namespace, config: Config) -> None:
    config = remembered(config)
    if arguments.jsonl:
        _print_jsonl(config)
    else:
        _print_report(config, arguments.samples)


def _print_jsonl(config: Config) -> None:
    data = _load(config)
    for row in (row for feed in data.train.feeds for row in _in_file_order(feed)):
        sides = [_as_json(example, data.encoder) for example in row.examples]
        print(json.dumps(dict(zip(SIDES, sides, strict=True)) if sides[1:] else sides[0]))
    data.report_streams()


def _print_report(config: Config, samples: int) -> None:
    data, console = _load(config, gives_notes=False), Console(soft_wrap=True)

    def say(text: str = "") -> None:
        console.print(Text(printable(text)))

    held = {_digest(row) for rows in data.valid.sets for row in rows}
    total = sum(source.weight for source in data.sources)
    for source, feed in zip(data.sources, data.train.feeds, strict=False):
        tally = _Tally(_in_file_order(feed), held, samples)
        summary = feed.summary if isinstance(feed, Stream) else feed.rows.store.summary
        share = f" ({source.weight / total:.0%} of the rows drawn)" * (len(data.sources) > 1)
        say(f"Training: {format_list([part.name for part in source.parts['train']])}{share}")
        say("\n".join(tally.lines(summary, data.encoder)))
        if held:
            places = f" ({format_list(tally.shared_origins, total=tally.shared)})" * bool(
                tally.shared
            )
            say(f"  Rows also in the validation set: {tally.shared:,}{places}")
        for row in tally.samples:
            say(f"\n{row.origin}, with trained tokens \u27e6like this\u27e7:")
            for name, side in zip(SIDES, row.examples, strict=False):
                label = Text(f"{name.capitalize()}: " * (len(row.examples) > 1), "bold")
                console.print(label, _marked(side, data.encoder.tokenizer), sep="")
            if row.case:
                expected = Case.of(row).expected
                say("The model writes what follows." + f" Expected: {expected}" * bool(expected))
            if data.encoder.objective.has_labels:
                say(f"This answer is {'good' if row.examples[0].extras['label'] else 'bad'}.")
            if row.scores_prompt:
                say("This objective also learns the chosen side's prompt.")
        say()
    for title, sets in (("Validation", data.valid.sets), ("Test", data.test.sets)):
        for rows in filter(len, sets):
            whole = rows.chosen is None and len(rows) == rows.store.summary.counts["rows"]
            names = format_list([part.name for part in rows.store.parts])
            say(f"{title}: {names if whole else 'held out of ' + names}")
            own = rows.store.summary if whole else None
            say("\n".join(_Tally(rows, set(), 0).lines(own, data.encoder)) + "\n")


class _Tally:
    """One pass over some rows."""

    def __init__(self, rows: Iterable[Row], held: set[bytes], samples: int) -> None:
        self.lengths: Counter[int] = Counter()
        self.tokens = self.trained = self.shared = 0
        self.image_tokens, self.images, self.rows_with_images = 0, set[int](), 0
        self.samples: list[Row] = []
        self.shared_origins: list[str] = []
        for row in rows:
            self.lengths[row.length] += 1
            self.tokens += sum(len(side.tokens) for side in row.examples)
            self.trained += row.targets
            self.image_tokens += sum(int(is_image(side.tokens).sum()) for side in row.examples)
            self.images.update(own := [n for side in row.examples for n in images_in(side.tokens)])
            self.rows_with_images += bool(own)
            if len(self.samples) < samples:
                self.samples.append(row)
            if held and _digest(row) in held:
                self.shared += 1
                self.shared_origins += [row.origin] * (self.shared <= 5)

    def lines(self, summary: Summary | None, encoder: Encoder) -> Iterator[str]:
        tokens, limit = self.tokens, encoder.limit
        if encoder.objective.completions_per_prompt:
            yield f"  {self.lengths.total():,} prompts, {tokens:,} tokens. Completions are sampled."
        else:
            yield (
                f"  {self.lengths.total():,} rows, {tokens:,} tokens, of which {self.trained:,}"
                f" ({self.trained / max(1, tokens):.0%}) are trained"
            )
        if self.images and (image_registry := encoder.model.image_registry):
            low, *_, high = sorted(
                2 * [image_registry.pictures[n].layout.count for n in self.images]
            )
            each = f"{low:,} to " * (low < high) + f"{high:,}"
            yield (
                f"  Images: {len(self.images):,} different ones in"
                f" {count(self.rows_with_images, 'row')}, of {each} tokens each. They are"
                f" {self.image_tokens / tokens:.0%} of all tokens."
            )
        if summary:
            counts = summary.counts
            yield "  Formats: " + ", ".join(f"{form} ({n:,})" for form, n in summary.forms.items())
            lost = f", losing {counts['tokens_lost']:,} tokens" * bool(counts["cut"])
            yield f"  Rows cut to {limit:,} tokens: {counts['cut']:,}{lost}"
            yield f"  Rows skipped, with nothing to learn: {counts['skipped'] + counts['alike']:,}"
            yield from (f"  {note}" for note in summary.about_rows().values())
            for note in summary.about_counts(limit):
                log.warning("%s", note)
        if self.lengths:
            yield "  Tokens in a row:"
            yield from self._histogram()

    def _histogram(self) -> Iterator[str]:
        low, high = min(self.lengths), max(self.lengths)
        step = -(-(high - low + 1) // _BINS)
        bins = Counter[int]()
        for length, rows in self.lengths.items():
            bins[(length - low) // step] += rows
        for number, start in enumerate(range(low, high + 1, step)):
            bar = "\u2588" * -(-_BAR * bins[number] // max(bins.values()))
            yield f"  {start:>8,} to {min(high, start + step - 1):<8,}{bar} {bins[number]:,}"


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
    return hashlib.blake2b(
        b"".join(side.tokens.tobytes() for side in row.examples), digest_size=12
    ).digest()


def _decoded(tokens: np.ndarray, tokenizer: Any) -> str:
    runs = np.split(tokens, np.flatnonzero(np.diff(is_image(tokens))) + 1)
    return "".join(
        f"[{len(run):,} image tokens]" if is_image(run).any() else tokenizer.decode(run.tolist())
        for run in runs
    )


def _marked(example: Example, tokenizer: Any) -> Text:
    text, decoded = Text(), ""
    edges = [0, *(np.flatnonzero(np.diff(example.weights != 0)) + 1), len(example.tokens)]
    for start, stop in itertools.pairwise(edges):
        # Decoding a piece alone would lose the space that it starts with.
        before, decoded = decoded, _decoded(example.tokens[:stop], tokenizer)
        piece = decoded[len(before.rstrip("\ufffd")) :]
        if len(piece) > _LONGEST_PIECE:
            half = _LONGEST_PIECE // 2
            piece = f"{piece[:half]} [{len(piece) - 2 * half:,} more characters] {piece[-half:]}"
        if example.weights[start]:
            text.append(f"\u27e6{printable(piece)}\u27e7", "green")
        else:
            text.append(printable(piece), "dim")
    return text
