import pytest


@pytest.fixture(autouse=True)
def in_a_working_directory(work):
    """Every test here has a small Llama, a text and an empty home."""
