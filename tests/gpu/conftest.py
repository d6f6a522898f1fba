import gc

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, or `make test-gpu` with a CPU build of torch")


@pytest.fixture(autouse=True)
def in_a_working_directory(gpu, work):
    """Every test here starts with a model in `llama` and a text in `corpus`."""


@pytest.fixture
def free_memory(monkeypatch):
    """Takes the bytes that are to be free on each simulated GPU, in this process and in those that it starts."""

    def set_free(*sizes):
        gc.collect()
        totals = [int(size) + torch.cuda.memory_allocated(index) for index, size in enumerate(sizes)]
        monkeypatch.setenv("SIMULATED_GPU_MEMORY", ",".join(map(str, totals)))
        for index in range(len(sizes)):
            torch.cuda.reset_peak_memory_stats(index)

    return set_free
