"""Keep the user's files and name out of a report that is meant to be published."""

import re

from mlxtune.errors import first_line
from mlxtune.text import printable

_PATH = re.compile(r"(?<!\w)~?/[^:'\"]+")  # Up to a quote or a colon, as a name may have spaces.


def without_paths(error: BaseException) -> str:
    """Return the start of an error's message, with its paths left out."""
    return printable(_PATH.sub("(a path)", first_line(error)))
