"""Spares a command the seconds that Python's garbage collector spends on torch's and transformers' own objects."""

import atexit
import gc


def collect_less_often() -> None:
    """This affects the whole process, so the API never calls it. Short-lived cycles are freed as soon as before."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)
    atexit.register(gc.freeze)  # Python would otherwise search every object for cycles as it exits
