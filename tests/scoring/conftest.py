import pytest


@pytest.fixture
def small_blocks(monkeypatch):
    """Several blocks, runs of positions and parts, even for a tiny model."""
    monkeypatch.setattr("stages.scoring.head.CPU_BLOCK", (24, 24 * 64))
    monkeypatch.setattr("stages.scoring.head.GPU_BLOCK", (24, 24 * 64))
    monkeypatch.setattr("stages.scoring.logits_session.MAX_PART_TOKENS", 64)
