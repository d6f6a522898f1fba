"""What the user is told: mistakes, warnings and progress. All of it goes to stderr, and none through `logging`."""

import sys
import warnings
from typing import Any


class UserError(ValueError):
    """A mistake that the user can fix. Its message gives the cause and the fix; commands print it with no traceback."""


class NoSuchRole(UserError):
    """The dataset cannot serve this role. `dvc repro` leaves the branch empty; a command that needs it fails."""


class LoadError(UserError):
    """A model or a tokenizer cannot be loaded in this process. One in which a caller has registered classes may."""


class DataWarning(UserWarning):
    """The run goes on, but its figures may not mean what the user expects."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def say(message: str) -> None:
    sys.stderr.write(f"{message}\n")  # one write, so that threads' lines do not mix
    sys.stderr.flush()


def in_units(size: float) -> str:
    """Bytes, in decimal units."""
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    return f"{size / unit:,.{2 if size < 10 * unit else 1}f} {name}"


def progress(description: str, total: int | None, unit: str) -> Any:
    """A tqdm bar that appears only once the work has taken a second, and redraws rarely in a log file."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(desc=description, total=total, unit=unit, unit_scale=True, delay=1, mininterval=interval, leave=False)
