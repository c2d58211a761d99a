"""Sampled batches that later iterations will train on, in the form in which they are stored."""

import base64
import io
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlxtune.rows import Row


@dataclass(frozen=True)
class Waiting:
    """The packed `batches` of the round that ends with the iteration `until`."""

    until: int = 0
    batches: tuple[bytes, ...] = ()


def pack(fields: dict[str, Any], rows: Sequence[Row]) -> bytes:
    """Compress a batch: a line of JSON with its `fields`, and then the bytes of its rows."""
    stored_rows = [row.to_bytes() for row in rows]
    index = [[row.origin, len(stored)] for row, stored in zip(rows, stored_rows, strict=True)]
    line = json.dumps(fields | {"rows": index}).encode() + b"\n"
    return zlib.compress(line + b"".join(stored_rows))


def unpack(packed: bytes) -> dict[str, Any]:
    """Return the fields of a packed batch, with its `rows` among them."""
    stream = io.BytesIO(zlib.decompress(packed))
    fields = json.loads(stream.readline())
    rows = [Row.from_bytes(stream.read(length), origin) for origin, length in fields["rows"]]
    return fields | {"rows": rows}


def pack_from_format_3(batch: dict[str, Any]) -> bytes:
    """Pack a batch that a checkpoint of format 3 holds as JSON, with its rows in base64."""
    rows = [
        Row.from_bytes(zlib.decompress(base64.b64decode(text)), origin)
        for text, origin in batch["rows"]
    ]
    return pack(batch, rows)
