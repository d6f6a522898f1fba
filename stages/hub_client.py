"""Patience for the requests that the hub's client does not retry itself: listings, and questions about one file."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from stages.messages import say

Answer = TypeVar("Answer")
WAITS = (1, 2, 4, 8, 8)  # seconds, as in the client's downloads
_BUSY = (429, 500, 502, 503, 504)


def patiently(request: Callable[[], Answer]) -> Answer:
    """Ask again while the hub says that it is busy. One that is out of reach fails at once."""
    for wait in WAITS:
        try:
            return request()
        except Exception as error:  # the client's errors share no base class
            if status_of(error) not in _BUSY:
                raise
            say(f"The hub answered {status_of(error)}. Asking again in {wait} s.")
            time.sleep(wait)
    return request()


def status_of(error: Exception) -> Any:
    return getattr(getattr(error, "response", None), "status_code", None)


def timeout(usual: float) -> float:
    """Seconds of silence after which the hub counts as out of reach.

    Over an hour in the client's variable means that downloads should never give up, not that a run should hang here.
    """
    seconds = float(os.environ.get("HF_HUB_ETAG_TIMEOUT") or usual)
    return seconds if seconds <= 3600 else usual
