"""Keeps compiled kernels on disk. Lowering runs before JAX looks in its own cache."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

from jax_ops._src.compiler.interface import HEADERS, Binary, Compiler

_CHECKSUM_BYTES, _COUNT_BYTES = 32, 4


def folder() -> Path:
    chosen = os.environ.get("JAX_OPS_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("jax_ops")


def compiled(compiler: Compiler, source: str) -> Binary:
    """A damaged entry is a miss, and a folder that cannot be written is no cache."""
    headers = [path.read_bytes() for path in sorted(HEADERS.rglob("*.h"))]
    key = hashlib.sha256(b"\0".join([compiler.identity.encode(), source.encode(), *headers]))
    path = folder() / f"{key.hexdigest()}.kernel"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, contents = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(path, contents):
            return Binary(contents[_COUNT_BYTES:], int.from_bytes(contents[:_COUNT_BYTES]))
    binary = compiler.compile(source)
    contents = binary.spilled_bytes.to_bytes(_COUNT_BYTES) + binary.code
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            written = Path(private, path.name)
            written.write_bytes(_checksum(path, contents) + contents)
            written.replace(path)  # Another process sees the whole entry, or none.
    return binary


def _checksum(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()
