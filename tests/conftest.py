import gc
import os
import pickle
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from stages.util import worker

CALL_WORKER = worker._call_worker
SHARED = Path(__file__).resolve().parents[2] / "shared"

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # read when Ray is imported: it then stays on loopback

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"shared", "browser"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)


def pytest_collection_finish():
    gc.freeze()  # releasing a model collects garbage, which would go through all that has been imported each time


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton prints its objects as leaks


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test sees the user's cache, data or DVC settings."""
    root = tmp_path_factory.mktemp("isolated")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LMSTAGES_HOME", "DVC_SITE_CACHE_DIR", "DVC_GLOBAL_CONFIG_DIR", "HF_DATASETS_CACHE"):
            patch.setenv(name, os.fspath(root / name.lower()))
        patch.setenv("DVC_NO_ANALYTICS", "1")
        patch.setenv("LMSTAGES_VERBOSE", "1")  # which names each step that runs
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        for name in ("LMSTAGES_DATA", "LMSTAGES_PULL", "RAY_ADDRESS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and so would every program that the tests start and then interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real corpora and expected values in ../shared")
    return SHARED


@pytest.fixture
def corpora(shared, monkeypatch):
    """The real corpora, set as LMSTAGES_DATA."""
    monkeypatch.setenv("LMSTAGES_DATA", os.fspath(shared / "corpora"))
    return shared / "corpora"


@pytest.fixture(scope="session", autouse=True)
def no_worker():
    """What a worker process would run is run in this one, which has done the imports and has a test's patches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "_call_worker", lambda _, function, values: function(*pickle.loads(pickle.dumps(values))))
        for module in ("build", "request"):
            patch.setattr(f"stages.run.{module}.prepare_worker", lambda *_: None)
        yield


@pytest.fixture(autouse=True)
def no_checkpoint_code():
    """An earlier test's import of a checkpoint's own code would keep this process from counting as clean."""
    for name in [name for name in list(sys.modules) if name.startswith("transformers_modules.")]:
        del sys.modules[name]


@pytest.fixture
def real_worker(monkeypatch):
    monkeypatch.setattr(worker, "_call_worker", CALL_WORKER)
    for module in ("build", "request"):
        monkeypatch.setattr(f"stages.run.{module}.prepare_worker", worker.prepare_worker)


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing them takes most of a report's time."""
    from stages.reporting.charts.canvas import Chart

    def render(name, title, *_, **__):
        return Chart(name, title, {"svg": b"<svg></svg>"})

    for module in ("tradeoff", "profiles"):
        monkeypatch.setattr(f"stages.reporting.charts.{module}.render", render)


@pytest.fixture
def small_blocks(monkeypatch):
    """Several blocks, runs of positions and parts, even for a tiny model."""
    monkeypatch.setattr("stages.scoring.head.CPU_BLOCK", (24, 24 * 64))
    monkeypatch.setattr("stages.scoring.head.GPU_BLOCK", (24, 24 * 64))
    monkeypatch.setattr("stages.scoring.logits_session.MAX_PART_TOKENS", 64)
