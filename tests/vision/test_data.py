"""Images in rows, in all the forms that users have, and what is wrong with some of them."""

import base64
import csv
import hashlib
import io
import json
import struct
import sys
import zlib
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

from mlxtune import InputError
from mlxtune.config import load_config
from mlxtune.data.splits import load_splits
from mlxtune.engine.layout import arrange
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.image_tokens import as_tokens, images_in, is_image, token_for
from mlxtune.model.files import ModelFiles
from mlxtune.rows import sequences
from mlxtune.vision import images
from tests.tiny import write_jsonl
from tests.vision.oracle import Oracle
from tests.vision.tiny import FAMILIES, chat, picture

ANSWER = {"role": "assistant", "content": "A cat."}
PLAIN = {"prompt": "What?", "completion": "A cat."}


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


CAT = encoded(picture(0))
URI = "data:image/png;base64," + base64.b64encode(CAT).decode()


@pytest.fixture
def read(vision_model, tmp_path):
    """The training rows of a file, or of records beside the files cat.png and dog.png."""
    (folder := tmp_path / "data").mkdir()
    (folder / "cat.png").write_bytes(CAT)
    picture(1, (24, 56)).save(folder / "dog.png")

    def rows(data, family="qwen3_vl", **settings):
        if isinstance(data, list):
            data = write_jsonl(folder / "train.jsonl", data)
        settings = {"model": vision_model(family), "val_batches": 0} | settings
        config = load_config(settings | ({"data": str(data)} if data else {}))
        rows.splits = load_splits(config, ModelFiles.of(config))
        return list(rows.splits.train.sets[0])

    rows.folder = folder
    return rows


def asking(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWER]}


def test_every_way_to_give_an_image_makes_the_same_row(read):
    what, source = {"type": "text", "text": "What?"}, {"type": "base64", "data": URI[22:]}
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat."}]
    records = [
        asking({"type": "image_url", "image_url": {"url": "cat.png", "detail": "low"}}, what),
        asking({"type": "image_url", "image_url": {"url": URI}}, what),
        asking({"type": "input_image", "image_url": (read.folder / "cat.png").as_uri()}, what),
        asking({"type": "image", "image": str(read.folder / "cat.png")}, what),
        asking({"type": "image", "source": source}, what),
        asking({"type": "image", "text": None}, what) | {"images": ["cat.png"]},
        asking({"type": "image", "index": 0}, what) | {"images": [{"path": "cat.png"}]},
        asking(what) | {"image": "./cat.png"},
        {"messages": [{"role": "user", "content": "What?"}, ANSWER], "Image": URI},
        {"conversations": turns, "image": "cat.png"},
        {"instruction": "What?", "output": "A cat.", "images": ["cat.png"]},
        PLAIN | {"image": "cat.png", "images": []},
    ]
    rows = read(records, train_on="assistant")
    with (table := read.folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[*PLAIN, "images"], [*PLAIN.values(), '["cat.png"]']])
    embedded = PLAIN | {"image": {"bytes": CAT, "path": "elsewhere.png"}}
    parquet.write_table(pyarrow.Table.from_pylist([embedded]), read.folder / "rows.parquet")
    hub = datasets.Dataset.from_list([PLAIN | {"images": [embedded["image"]]}])
    hub = hub.cast_column("images", datasets.List(datasets.Image()))
    hub.to_parquet(read.folder / "hub" / "train.parquet")
    rows += read(table, train_on="assistant")
    rows += read(read.folder / "rows.parquet", train_on="assistant")
    named = [{"path": str(read.folder / "hub"), "train_split": "train"}]
    rows += read(None, train_on="assistant", hf_dataset=named)
    assert len(rows) == len(records) + 3 and len({row.to_bytes() for row in rows}) == 1
    assert len(images_in(rows[0].examples[0].tokens)) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_are_the_processors_and_no_image_is_trained(read, vision_model, family):
    said = ["A ", "cat.png", " and", "dog.png"], "Pets.", ["cat.png"], "The first."
    [row, text] = read([{"messages": chat(*said)}, PLAIN], family, train_on="all")
    pictures = {name: Image.open(read.folder / name) for name in ("cat.png", "dog.png")}
    turns = [t if isinstance(t, str) else [pictures.get(p, p) for p in t] for t in said]
    oracle, [example] = Oracle(vision_model(family)), row.examples
    tokens = read.splits.encoder.images.with_placeholders(example.tokens)
    assert tokens.tolist() == oracle.inputs(chat(*turns))["input_ids"][0].tolist()
    assert (len(images_in(example.tokens)), images_in(text.examples[0].tokens)) == (2, [])
    trained = oracle.processor.tokenizer.decode(tokens[example.weights != 0].tolist())
    assert trained.replace("<|im_start|>", "|").replace("</s>\n", "") == (
        "|user\nA  and|assistant\nPets.|user\n|assistant\nThe first."
    )


def test_rows_share_a_prefix_only_as_far_as_their_images_are_the_same(read):
    def positions(*seeds):
        records = []
        for number, seed in enumerate(seeds):
            picture(seed, (64, 64)).save(read.folder / f"{seed}.png")
            records.append({"image": f"{seed}.png", "prompt": f"{number}?", "completion": "."})
        tokens, weights = sequences(read(records, train_on="assistant"))
        return arrange(tokens, weights, tile_cost=0).positions

    assert positions(0, 1, 2, 3) == 4 * positions(0)
    assert positions(0, 0, 0, 0) <= 4 * positions(0) - 3 * 64


def test_a_size_in_an_image_part_is_named(read, caplog):
    read([{"messages": chat(["cat.png"], "A cat.")}])
    assert "image part" not in caplog.text
    read([asking({"type": "image", "image": "cat.png", "resized_height": 16})])
    assert "an image part has resized_height, which is not used" in caplog.text


def test_the_manuals_rows_agree(read):
    written = Path("docs/vision.md").read_text("utf-8").split("```jsonl\n")[1].split("```")[0]
    rows = read([json.loads(line) for line in written.splitlines()])
    assert (len(rows), len({row.to_bytes() for row in rows})) == (3, 1)


def test_a_row_is_cut_before_an_image_and_not_inside_it(read, caplog):
    record = {"messages": chat(["cat.png", "What?"], "A cat.", ["dog.png"], "A dog.")}
    splitting = {"image_processor_kwargs": {"do_image_splitting": True}}  # An image is 3 crops.
    [whole] = read([record], "smolvlm", **splitting)
    tokens = whole.examples[0].tokens
    dog = np.flatnonzero(tokens == images_in(tokens)[1])
    for limit, kept in ((dog[0] + 1, dog[0]), (dog[16], dog[0]), (dog[-1] + 1, dog[-1] + 1)):
        [row] = read([record], "smolvlm", max_seq_length=int(limit), **splitting)
        assert row.length == kept
        assert f"losing {len(tokens) - kept} tokens" in caplog.messages[-1]


def test_photos_are_turned_and_any_colour_mode_becomes_rgb():
    upright, exif = picture(0), Image.Exif()
    exif[274] = 6  # The orientation of a phone that is held upright.
    for kind in ("PNG", "TIFF"):
        content = encoded(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)
        assert np.array_equal(images.decoded(content), upright)
        assert images.inspected(content) == (upright.size, False)
    for mode, colour, kind, expected in [
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 255), "PNG", (0, 0, 0)),
        ("L", 90, "JPEG", (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", (90, 90, 90)),
        ("CMYK", (255, 0, 255, 0), "JPEG", (0, 255, 0)),
    ]:
        found = images.decoded(encoded(Image.new(mode, (8, 8), colour), kind))
        assert (found.mode, found.getpixel((3, 3))) == ("RGB", expected)


def huge(side):
    """A PNG's header alone, so that it can only be refused without being decoded."""
    header = b"IHDR" + struct.pack(">II", side, side) + CAT[24:29]
    return CAT[:12] + header + struct.pack(">I", zlib.crc32(header)) + CAT[33:]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"image": "gone.png"}, "the image gone.png is missing"),
        ({"image": "."}, "is missing"),
        ({"image": "https://example.com/cat.png"}, "is a URL, and mlxtune fetches none"),
        ({"image": CAT[:900]}, "the image bad.png is damaged"),
        ({"image": encoded(picture(0), "JPEG")[:900]}, "is damaged"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0"}, "is in none of the formats"),
        ({"image": huge(9000)}, "over 64 megapixels"),
        ({"image": huge(90_000)}, "over 64 megapixels"),
        ({"image": "data:image/png;base64,abcde"}, "an image is not valid base64"),
        ({"image": 7}, "should be a file's path"),
        ({"images": ["cat.png"] * 65}, "64 images at most"),
        ({"image": "cat.png", "prompt": "<image><image>"}, "2 places for an image.* but 1 image"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "1 place .* but 0 images"),
        ({"prompt": "Look: <|image_pad|>"}, "the chat has 0 images, but"),
        ({"image": "cat.png", "prompt": None, "text": "A cat."}, "no message of the user's"),
    ],
)
def test_a_bad_image_is_named_by_file_and_line(read, fields, words):
    if isinstance(fields.get("image"), bytes):
        (read.folder / "bad.png").write_bytes(fields["image"])
        fields = {"image": "bad.png"}
    with pytest.raises(InputError, match=rf"train\.jsonl:2: .*{words}"):
        read([PLAIN | {"image": "cat.png"}, PLAIN | fields])


def test_a_lost_image_and_further_frames_are_announced(read, caplog):
    picture(0).save(read.folder / "moving.gif", save_all=True, append_images=[picture(1)])
    read([PLAIN | {"image": "moving.gif"}, PLAIN | {"prompt": "<image>What?", "image": ""}])
    assert "train.jsonl:1) has several frames or pages" in caplog.text
    assert "train.jsonl:2), <image> has no image to stand for" in caplog.text


def test_an_images_token_never_changes_since_checkpoints_hold_fingerprints_of_it(read):
    (read.folder / "dot.bmp").write_bytes(content := encoded(Image.new("RGB", (8, 8)), "BMP"))
    [row] = read([PLAIN | {"image": "dot.bmp"}])
    digest = int(hashlib.sha256(content).hexdigest(), 16)
    assert images_in(row.examples[0].tokens) == [2**62 + digest % 2**61]


def test_an_edited_image_is_read_anew_although_its_row_is_the_same(read):
    [before] = read([PLAIN | {"image": "cat.png"}])
    picture(5).save(read.folder / "cat.png")
    [after] = read(read.folder / "train.jsonl")
    assert before.length == after.length and before.to_bytes() != after.to_bytes()


def test_text_needs_no_mlx_vlm_and_images_say_what_to_install(read, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    assert len(read([PLAIN | {"image": None}, PLAIN])) == 2
    [row] = read([PLAIN | {"image": "cat.png"}], vision=False)
    assert not is_image(row.examples[0].tokens).any()
    assert "the field image is not used" in caplog.text
    with pytest.raises(InputError, match=r"^[^\n]*: pip install 'mlxtune\[vision\]'$"):
        read(read.folder / "train.jsonl")


def test_a_stream_finds_its_images_and_a_misspelled_setting_is_refused(read, vision_model):
    data = write_jsonl(read.folder / "train.jsonl", [PLAIN, PLAIN | {"image": "cat.png"}])
    config = load_config({"model": vision_model(), "data": data, "streaming": True})
    splits = load_splits(config, ModelFiles.of(config))
    assert len(splits.encoder.model.image_registry.pictures) == 1
    with pytest.raises(InputError, match=r"no setting max_pixel\. Did you mean max_pixels"):
        read(Path(data), image_processor_kwargs={"max_pixel": 256})


def test_the_data_command_shows_what_images_cost(read, vision_model, cli):
    records = [PLAIN | {"image": name} for name in ("cat.png", "dog.png", "cat.png", None)]
    data = write_jsonl(read.folder / "a.jsonl", records)
    flags = ["data", "--model", vision_model(), "--data", data]
    out = cli(*flags)[1]
    assert "Images: 2 different ones in 3 rows, of 20 to 21 tokens each. They are 31% of" in out
    assert "<|vision_start|>[20 image tokens]<|vision_end|>" in out
    assert max(json.loads(cli(*flags, "--jsonl")[1].splitlines()[0])["tokens"]) < 288


@given(
    rows=st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=5), min_size=1, max_size=4),
    tile_tokens=st.integers(1, 60),
)
def test_no_tile_ends_inside_an_image_that_attends_both_ways(rows, tile_tokens):
    pieces = [[1] * 3, [2] * 12, [3, 4]]
    pieces += [[5, *[token_for(bytes([n]), True)] * 17, 6] for n in range(2)]
    tokens = [as_tokens([7, *(token for n in row for token in pieces[n]), 8]) for row in rows]
    batch = arrange(tokens, [np.ones(len(line)) for line in tokens], 0).cut(tile_tokens)
    for tile in batch.tiles:
        assert tile.width >= MIN_WIDTH
        assert (is_image(tile.inputs).sum(axis=1) % 17 == 0).all()
        smallest = tile.lines * MIN_WIDTH
        assert tile.inputs.size < max(tile_tokens, smallest) + 17 + 2 * smallest
