"""Build the twin if it is out of date: python -m twin"""

import sys

from twin import UnavailableError
from twin.native import build

try:
    build()
except UnavailableError as error:
    sys.exit(str(error))
