"""Results: the class, the store that keeps them, finding and comparing them, and those of older formats."""

from stages.result.result import Result

__all__ = ["Result"]  # pickles name the class by this path
