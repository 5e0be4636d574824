import pytest

from jax_ops._src.pairs import chunks, launch
from jax_ops._src.pairs.scalars import Unsupported


@pytest.fixture
def in_chunks(monkeypatch):
    """No kernel takes any program, and a chunk holds a few hundred pairs."""

    def refuse(*_):
        raise Unsupported("the test says so")

    monkeypatch.setattr(launch, "_launch", refuse)
    monkeypatch.setattr(chunks, "BUDGET_BYTES", 1 << 15)


@pytest.fixture(params=["kernel", "chunks"])
def kernels(request):
    """Runs a test both ways, and gives the kernels that it must then find."""
    if request.param == "chunks":
        request.getfixturevalue("in_chunks")
    return ["pairs"] if request.param == "kernel" else []
