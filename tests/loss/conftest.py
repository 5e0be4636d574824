import pytest

from jax_ops._src.loss import launch


@pytest.fixture
def small_chunks(monkeypatch):
    """Nothing caches a lowering between the tests, since each makes its own functions."""
    monkeypatch.setattr(launch, "KEEPING_BYTES", 20_000)
    monkeypatch.setattr(launch, "RECOMPUTING_BYTES", 10_000)
    monkeypatch.setattr(launch, "RECOMPUTING_TOKENS", 16)
