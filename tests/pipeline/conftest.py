import shutil
import uuid

import pytest

from stages.cli.init import init
from tests.projects import ran, write_corpus, write_model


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
    defaults.write_text(defaults.read_text().replace("nsamples: 128", "nsamples: 4"))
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
