"""What the user is told: mistakes, warnings and progress. All of it goes to stderr, and none through `logging`."""

import os
import shutil
import sys
import textwrap
import warnings
from typing import Any

VERBOSE = "LMSTAGES_VERBOSE"  # the environment variable that --verbose sets


class UserError(ValueError):
    """A mistake that the user can fix. Its message gives the cause and the fix; commands print it with no traceback."""


class NoSuchRole(UserError):
    """The dataset cannot serve this role. `dvc repro` leaves the branch empty; a command that needs it fails."""


class LoadError(UserError):
    """A model or a tokenizer cannot be loaded in this process. It may load in a caller that registered its class."""


class DataWarning(UserWarning):
    """The run goes on, but its numbers may not mean what the user expects."""


def warn(message: str) -> None:
    """Issue a `DataWarning` that points at the caller's line, which is the first outside this package."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "stages",
        "contextlib",
        "functools",
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)


def is_verbose() -> bool:
    return os.environ.get(VERBOSE) == "1"


def say_if_verbose(message: str) -> None:
    if is_verbose():
        say(message)


def terminal_width() -> int | None:
    """The terminal's columns, or None if stderr is a log, which gets each message on one line."""
    return shutil.get_terminal_size().columns if sys.stderr.isatty() else None


def wrapped(text: str) -> str:
    """Wrap text to the terminal. Lines break only between words, so that a path or a key can be copied."""
    if (width := terminal_width()) is None:
        return text
    options: dict[str, Any] = {"subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
    return "\n".join(textwrap.fill(line, width, **options) for line in text.split("\n"))


def say(message: str) -> None:
    sys.stderr.write(f"{message}\n")  # one write, so that threads' lines do not mix
    sys.stderr.flush()


def in_units(size: float) -> str:
    """Bytes, in decimal units."""
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    return f"{size / unit:,.{2 if size < 10 * unit else 1}f} {name}"


def progress(description: str, total: int | None, unit: str, *, at_once: bool = False) -> Any:
    """A tqdm bar that appears once the work has taken a while. With `at_once`, it appears now, or a log gets a line."""
    from tqdm import tqdm

    is_terminal = sys.stderr.isatty()
    if at_once and not is_terminal:
        say(description)
    options: dict[str, Any] = {"delay": int(not at_once)} if is_terminal else {"delay": 30, "mininterval": 30}
    if total:
        options["bar_format"] = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(desc=description, total=total, unit=unit, unit_scale=True, leave=False, **options)
