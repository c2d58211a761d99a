import sys

from mlxtune.cli import main

sys.exit(main())
