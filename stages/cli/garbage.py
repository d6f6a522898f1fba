"""Spares a command the seconds that Python's garbage collector spends on torch's and transformers' own objects."""

import gc


def collect_less_often() -> None:
    """This affects the whole process, so the API never calls it. Short-lived cycles are freed as soon as before.

    The last collection, at exit, must stay. Without it Triton prints its own objects as leaks.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)
