"""What the user is told: mistakes, warnings and progress. All of it goes to stderr, and none through `logging`."""

import os
import re
import shlex
import shutil
import sys
import textwrap
import warnings
from typing import Any

VERBOSE = "LMSTAGES_VERBOSE"  # the environment variable that --verbose sets

# A warning gives its facts first. Its advice starts with the first later sentence that tells the reader what to do.
_ADVICE = re.compile(r"(?<=\.) (?=(To|If|Set|Give|Name|Add|Use|Run|Running|Put|A glob,|[\w.]+=\w+) |`)")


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


def without_advice(warning: str) -> str:
    """The facts of a warning, for a reader who did not run the command."""
    return _ADVICE.split(warning, maxsplit=1)[0]


def printable(text: str) -> str:
    """Spell out line breaks and control characters, which would break a table or drive a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shell_word(word: str) -> str:
    """Quote a word for a shell. One that holds single quotes gets double quotes if it can, which are easier to read."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)


def is_terminal(stream: Any) -> bool:
    """A notebook or a logger may put an object with only `write` and `flush` in a stream's place."""
    return hasattr(stream, "isatty") and stream.isatty()


def is_verbose() -> bool:
    return os.environ.get(VERBOSE) == "1"


def say_if_verbose(message: str) -> None:
    if is_verbose():
        say(message)


def terminal_width() -> int | None:
    """The terminal's columns, or None if stderr is a log, which gets each message on one line."""
    return shutil.get_terminal_size().columns if is_terminal(sys.stderr) else None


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

    on_terminal = is_terminal(sys.stderr)
    if at_once and not on_terminal:
        say(description)
    options: dict[str, Any] = {"delay": int(not at_once)} if on_terminal else {"delay": 30, "mininterval": 30}
    if total:
        options["bar_format"] = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(desc=description, total=total, unit=unit, unit_scale=True, leave=False, **options)
