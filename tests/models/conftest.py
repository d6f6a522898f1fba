import shutil

import pytest

from tests.projects import write_corpus
from tests.scoring.ggufs import write_llama


@pytest.fixture(scope="session")
def first_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_llama(root / "llama")
    write_corpus(root / "corpus")
    return root


@pytest.fixture(autouse=True)
def work(first_files, tmp_path, monkeypatch):
    """A working directory with a model in `llama` and a text in `corpus`, and an empty home."""
    shutil.copytree(first_files, tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "home"))
    return tmp_path / "work"
