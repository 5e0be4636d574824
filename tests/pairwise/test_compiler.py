"""The run-time compiler's cache, and when it is called. A stand-in compiles here."""

import concurrent.futures
import shutil
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._src import compiler
from jax_ops._src.compiler import cache, hiprtc, nvrtc, targets
from jax_ops._src.core import native
from tests.pairwise.judge import check, points, squared_distance
from tests.support import F32

pytestmark = pytest.mark.host


class Recorder:
    identity = "a stand-in"

    def __init__(self):
        self.sources = []

    def compile(self, source):
        self.sources.append(source)
        return compiler.Binary(source.encode() * 100, 8 * (source == "1"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_OPS_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def pretend(monkeypatch):
    """Lowers as for a GPU whose target this function finds."""

    def use(find):
        monkeypatch.setattr(native, "runs_gpu_kernels", lambda _: True)
        monkeypatch.setattr(native.extension, "uses_portable_gpu_paths", bool, raising=False)
        monkeypatch.setattr(native.extension, "gpu_has_float64", True)
        monkeypatch.setitem(compiler.FINDERS, native.extension.gpu_vendor, find)
        targets._target.cache_clear()

    yield use
    targets._target.cache_clear()


def test_an_entry_serves_only_its_own_source_compiler_and_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "HEADERS", shutil.copytree(cache.HEADERS, tmp_path / "headers"))
    recorder = Recorder()
    first = cache.compiled(recorder, "1")
    assert cache.compiled(recorder, "1") == first == (b"1" * 100, 8)
    cache.compiled(recorder, "2")
    recorder.identity = "another version"
    cache.compiled(recorder, "1")
    with open(tmp_path / "headers/ops/pairs/device/sinks/sum.h", "a") as header:
        header.write("\n")
    cache.compiled(recorder, "1")
    assert recorder.sources == ["1", "2", "1", "1"]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:40], lambda b: b[:-1], lambda b: b[:-1] + b"?"]
)
def test_a_damaged_entry_is_a_miss(damage, folder):
    recorder = Recorder()
    whole = cache.compiled(recorder, "1")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.compiled(recorder, "1") == cache.compiled(recorder, "1") == whole
    assert len(recorder.sources) == 2


def test_a_folder_that_cannot_be_written_is_no_cache(folder):
    folder.write_text("a file is in the way")
    assert cache.compiled(Recorder(), "12").code == b"12" * 100


def test_the_default_folder_is_the_users(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_OPS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.compiled(Recorder(), "1")
    assert len([*tmp_path.glob("jax_ops/*.kernel")]) == 1


def test_many_writers_at_once(folder):
    sources = [str(number // 8) * 10_000 for number in range(64)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = [*pool.map(lambda source: cache.compiled(Recorder(), source).code, sources)]
    assert found == [source.encode() * 100 for source in sources]
    assert len([*folder.iterdir()]) == 8


def _lower(fn, rows=200, columns=300, width=3):
    x, y = np.ones((rows, width), F32), np.ones((columns, width), F32)
    return jax.jit(lambda x, y: jax_ops.pairwise(fn, x, y).reduce("logsumexp", 1)).lower(x, y)


@pytest.mark.parametrize("width", [3, 40])
def test_only_a_new_formula_compiles(width, pretend):
    recorder = Recorder()
    pretend(lambda *_: compiler.Target(recorder, compiler.Chip(132, 227 << 10, True)))

    def scaled(function, epsilon, array):
        return lambda x, y: function(squared_distance(x, y) / epsilon) + array[1]

    _lower(scaled(jnp.sin, 0.1, jnp.arange(2.0, dtype=F32)), width=width)
    _lower(scaled(jnp.sin, 0.003, jnp.full(2, 7, F32)), 5000, 70_001, width)
    assert len(recorder.sources) == 1
    _lower(scaled(jnp.cos, 0.1, jnp.arange(2.0, dtype=F32)), width=width)
    assert len(recorder.sources) == 2


def test_a_compilers_error_names_the_formula(pretend):
    class Failing(Recorder):
        def compile(self, source):
            raise compiler.CompileError("error: no such thing")

    pretend(lambda *_: compiler.Target(Failing(), compiler.Chip(132, 99 << 10)))
    with pytest.raises(compiler.CompileError, match=r"(?s)test_compiler.py:\d+.*no such thing"):
        _lower(lambda x, y: jnp.tanh(x @ y))


@pytest.mark.parametrize(
    ("make", "advice"),
    [(nvrtc.Nvrtc, "pip install .*nvidia-cuda-nvrtc"), (hiprtc.Hiprtc, "Install ROCm")],
)
def test_with_no_compiler_it_warns_once_and_runs_in_chunks(
    make, advice, pretend, monkeypatch, folder
):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setenv("ROCM_PATH", str(folder))
    monkeypatch.setattr(hiprtc.ctypes.util, "find_library", lambda _: str(folder / "absent.so"))
    pretend(lambda *_: make(["sm_90"]))
    x = points(np.random.default_rng(0), 30, 3)

    def call(pairwise, x):
        return pairwise(squared_distance, x, x).reduce("sum", 1)

    with pytest.warns(UserWarning, match=advice) as caught:
        check(call, x, kernels=[])
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        _lower(jnp.dot)
