import pytest

from stages.tokens import engine, shards
from tests.tokens import toys


@pytest.fixture
def tokenizer(request):
    """The tokenizer that the test names by indirect parametrization."""
    if request.param == "real_mistral":
        pytest.importorskip("tokenizers", "0.19", reason="an older one cannot read this tokenizer.json")
        return toys.named(request.param, request.getfixturevalue("shared"))
    return toys.named(request.param)


@pytest.fixture
def eager(monkeypatch):
    """Short texts take the paths of huge ones: the fast engine, cuts wherever allowed, and many shards."""
    for name in ("PIECE", "FALLBACK_SPAN", "WORTH_LOADING"):
        monkeypatch.setattr(engine, name, 1)
    monkeypatch.setattr(shards, "SHARD_BYTES", 400)
    monkeypatch.setattr(shards, "SHARD_DOCUMENTS", 7)
