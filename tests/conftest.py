import gc
import os
import pickle
import shutil
import signal
import sys
import uuid
from pathlib import Path

import hypothesis
import pytest

from stages.cli.init import init
from stages.util import worker
from tests.projects import ran, write_corpus, write_model

CALL_WORKER = worker._call_worker
SHARED = Path(__file__).resolve().parents[2] / "shared"

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # read when Ray is imported: it then stays on loopback

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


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
        yield


@pytest.fixture(autouse=True)
def no_checkpoint_code():
    """An earlier test's import of a checkpoint's own code would keep this process from counting as clean."""
    for name in [name for name in list(sys.modules) if name.startswith("transformers_modules.")]:
        del sys.modules[name]


@pytest.fixture
def real_worker(monkeypatch):
    monkeypatch.setattr(worker, "_call_worker", CALL_WORKER)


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


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    root = tmp_path_factory.mktemp("pristine")
    write_model(root / "model")
    write_model(root / "sibling", seed=1)
    write_model(root / "stranger", tokenizer_seed=1)
    write_corpus(root / "corpus")
    return root


@pytest.fixture
def project(pristine, tmp_path, monkeypatch):
    """The working directory and home. `sibling` has the tokenizer of `model`, and `stranger` has another."""
    root = tmp_path / "project"
    shutil.copytree(pristine, root)
    init(root)
    (root / "params.yaml").write_text("dataset: files\ndataset.path: corpus\nmodel: model\nnsamples: 4\nseed: 0\n")
    defaults = root / "conf/config.yaml"  # which the API reads too
    defaults.write_text(defaults.read_text() + "nsamples: 4\n")
    monkeypatch.chdir(root)
    monkeypatch.delenv("LMSTAGES_HOME")
    return root


@pytest.fixture
def settings():
    """The project's params.yaml, for the API."""
    return {"dataset": "files", "dataset.path": "corpus", "model": "model"}


@pytest.fixture
def steps(capsys):
    """The steps computed in this process since it was last called."""
    return lambda: ran(capsys.readouterr().err)


@pytest.fixture
def during_scoring(monkeypatch):
    """Takes something to do once the score stage has begun."""
    from stages.scoring import scorer

    def arrange(action, original=scorer.score):
        def score(*arguments, **options):
            action()
            return original(*arguments, **options)

        monkeypatch.setattr(scorer, "score", score)

    return arrange


@pytest.fixture(scope="session")
def s3_server():
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture(params=["directory", "s3"])
def remote(request, project, tmp_path, monkeypatch):
    """Gives the project a default remote, and is the text that does so in .dvc/config."""
    place = f"url = {tmp_path / 'remote'}"
    if request.param == "s3":
        endpoint, bucket = request.getfixturevalue("s3_server"), uuid.uuid4().hex
        (tmp_path / "aws").touch()
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            monkeypatch.setenv(name, str(tmp_path / "aws"))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        pytest.importorskip("boto3").client("s3", "us-east-1", endpoint_url=endpoint).create_bucket(Bucket=bucket)
        place = f"url = s3://{bucket}/team\nendpointurl = {endpoint}"
    text = f"[core]\nremote = team\nanalytics = false\ncheck_update = false\n['remote \"team\"']\n{place}\n"
    (project / ".dvc/config").write_text(text)
    return text


@pytest.fixture(scope="session")
def first_files(tmp_path_factory):
    from tests.scoring.ggufs import write_llama

    root = tmp_path_factory.mktemp("models")
    write_llama(root / "llama")
    write_corpus(root / "corpus")
    return root


@pytest.fixture
def work(first_files, tmp_path, monkeypatch):
    """A working directory with a model in `llama` and a text in `corpus`, and an empty home."""
    shutil.copytree(first_files, tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "home"))
    return tmp_path / "work"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Takes the name of a home to work in. All the homes share one remote."""

    def enter(name):
        if not (home := tmp_path / name).exists():
            init(home)
            core = "[core]\nremote = t\nno_scm = true\nanalytics = false\ncheck_update = false\n"
            (home / ".dvc/config").write_text(f"{core}['remote \"t\"']\nurl = {tmp_path}/remote\n")
        monkeypatch.setenv("LMSTAGES_HOME", str(home))
        return home

    return enter
