"""Load what `FILE.py:NAME` names, and say where in such a file an error arose."""

import sys
import traceback
from contextlib import redirect_stdout
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any

from mlxtune.errors import InputError, first_line


def is_code(name: str) -> bool:
    """Tell whether a name has the form `FILE.py:NAME`."""
    return name.rpartition(":")[0].endswith(".py")


class UserFiles:
    """The files of one run. Each runs once, so that its tools and its rewards share their state."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def find(self, name: str) -> Any:
        """Return what `FILE.py:NAME` names, or None if the file has no such thing."""
        file, _, attribute = name.rpartition(":")
        path = Path(file).expanduser()
        if path.resolve() not in self._modules:
            self._modules[path.resolve()] = _imported(path)
        return getattr(self._modules[path.resolve()], attribute, None)


def name_of(function: Any) -> str:
    """Return the name of a function or a class, or that of a callable object's class."""
    function_within = getattr(function, "func", function)  # A `partial` has no name of its own.
    return getattr(function_within, "__name__", type(function).__name__)


def describe_error(error: BaseException, file: Path) -> str:
    """Describe an error, with the last line of the user's file that it passed through."""
    text = f"{type(error).__name__}: {first_line(error)}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == file.name]
    return f"{text} (line {lines[-1]})" if lines else text


def _imported(path: Path) -> ModuleType:
    """Run a file as a module. As when Python runs it, it can import the files beside it."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    spec = util.spec_from_file_location(f"_user_code_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    sys.path.append(str(path.parent.absolute()))
    try:
        with redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{path} does not load: {describe_error(error, path)}. Correct it."
        ) from None
    return module
