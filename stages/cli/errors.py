"""Ends a command with a message, and no traceback, on a user's mistake or a fault of the machine."""

import errno
import sys
import warnings
from collections.abc import Callable
from typing import Any

from stages.messages import DataWarning, UserError, say
from stages.worker import clean_process


def run_command(work: Callable[[], None]) -> None:
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *place: Any, **options: Any) -> str:
        if category is DataWarning:
            return f"Warning: {message}\n"
        return usual_format(message, category, *place, **options)

    warnings.formatwarning = format_warning  # type: ignore[assignment]
    try:
        with clean_process():
            work()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        may_be_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)
        advice = "If the disk is full, free some space (`python -m stages.cache clean` helps). " if may_be_full else ""
        sys.exit(f"Error: {error}\n{advice}Nothing unfinished was stored; run the command again to carry on.")
    except KeyboardInterrupt:
        say("Interrupted. The same command carries on from the finished parts.")
        sys.exit(130)
