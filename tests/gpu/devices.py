"""What differs between a real GPU and the simulated one."""

import json
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch

SIMULATOR = sys.modules.get("simulated_gpu")
SIMULATED_ONLY = pytest.mark.skipif(SIMULATOR is None, reason="sets the simulated GPU's memory or kind")


def count_waits(work):
    """How often the host waits for the GPU during `work`."""
    if SIMULATOR:
        before = SIMULATOR.waits.value
        work()
        return SIMULATOR.waits.value - before
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return len(caught)


def recorded_devices(home=None):
    """The devices that the cached scores of this home were computed on."""
    files = Path(home or os.environ["LMSTAGES_HOME"]).glob(".stages/**/data/facts.json")
    facts = [json.loads(path.read_text()) for path in files]
    return {one[who]["device"] for one in facts for who in ("model", "reference") if one.get(who)}
