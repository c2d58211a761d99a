"""Safetensors files that carry a checksum of all their bytes in their metadata."""

import hashlib
import re
from pathlib import Path
from typing import BinaryIO

import mlx.core as mx

from mlxtune.atomic import replacing
from mlxtune.engine.trees import Arrays

KEY = "mlxtune_sha256"
_BLANK = "0" * 64  # Stands in the checksum's place while the file is hashed.
_ENTRY = re.compile(rb'"%b": ?"([^"]{64})"' % KEY.encode())
_LONGEST_HEADER = 100_000_000  # The limit that the safetensors format sets.
_BYTES_AT_ONCE = 2**18


def save(path: Path, tensors: Arrays, metadata: dict[str, str]) -> None:
    """Write the tensors with a checksum.

    The file replaces an earlier one only once the device has confirmed all its work.
    """
    with replacing(path) as partial:
        mx.save_safetensors(str(partial), tensors, metadata | {KEY: _BLANK})
        mx.synchronize()
        with partial.open("r+b") as file:
            entry = _find_entry(file)
            assert entry
            checksum = _compute(file, entry)
            file.seek(entry.start(1))
            file.write(checksum)


def verify(path: Path, required: bool) -> None:
    """Raise `ValueError` if the file has changed. Files of earlier releases have no checksum."""
    with path.open("rb") as file:
        entry = _find_entry(file)
        if entry and entry[1] != _compute(file, entry):
            raise ValueError("its contents do not match its checksum")
    if required and not entry:
        raise ValueError("its checksum is missing")


def _find_entry(file: BinaryIO) -> re.Match[bytes] | None:
    """Find the checksum's entry in the header, and leave the file at the first tensor."""
    length_bytes = file.read(8)
    length = min(int.from_bytes(length_bytes, "little"), _LONGEST_HEADER)
    return _ENTRY.search(length_bytes + file.read(length))


def _compute(file: BinaryIO, entry: re.Match[bytes]) -> bytes:
    """Hash the header, with the checksum blanked, and the rest of the file."""
    header = entry.string
    digest = hashlib.sha256(header[: entry.start(1)] + _BLANK.encode() + header[entry.end(1) :])
    while piece := file.read(_BYTES_AT_ONCE):
        digest.update(piece)
    return digest.hexdigest().encode()
