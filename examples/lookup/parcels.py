"""The tool. The model is shown its name and its parameter, and reads what it returns or raises."""

import json
from pathlib import Path

PARCELS = json.loads((Path(__file__).parent / "data" / "parcels.json").read_text())


def lookup(code: str) -> str:
    """Look up the cities on a parcel's route.

    Args:
        code: The parcel's number.
    """
    if code not in PARCELS:
        raise ValueError("There is no such parcel.")
    return ", ".join(f"{place}: {city}" for place, city in PARCELS[code].items())
