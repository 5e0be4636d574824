"""Importing, the examples in the documentation, and XLA's caches."""

import doctest
import os
import re
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from packaging.requirements import Requirement

import jax_ops
from jax_ops._src.core import native

pytestmark = pytest.mark.host
ROOT = Path(__file__).parent.parent


def python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def test_importing_starts_no_back_end():
    # A back end that had started would ignore this setting, and no such platform can start.
    result = python("import jax_ops; print(jax_ops.__version__)", JAX_PLATFORMS="missing")
    assert result.stdout.strip() == jax_ops.__version__, result.stderr


def test_importing_takes_no_optional_package():
    optional = {"equinox", "flax", "huggingface_hub", "matplotlib", "safetensors", "tokenizers"}
    result = python("import sys, jax_ops, jax_ops.layers, jax_ops.bench; print(*sys.modules)")
    assert "jax_ops.models.gpt2" in result.stdout.split()
    assert optional.isdisjoint(result.stdout.split())


def test_a_checkout_without_its_kernels_says_what_to_do():
    result = python("import sys; sys.modules['_jax_ops'] = None; import jax_ops")
    assert "run `pip install .`" in result.stderr


@pytest.mark.parametrize("name", [name for name in jax_ops.__all__ if name.islower()])
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, "jax_ops": jax_ops}
    test = doctest.DocTestParser().get_doctest(getattr(jax_ops, name).__doc__, names, name, None, 0)
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        results = doctest.DocTestRunner().run(test)
    assert results.failed == 0
    assert results.attempted > 0 or name == "reference"


@pytest.mark.parametrize("page", ["README.md", "docs/pairwise.md", "docs/attention.md"])
def test_the_example_runs(page):
    example = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    assert example
    result = python(example)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("built", "chip", "driver", "problem"),
    [
        ("sm_90a", "sm_90", 12080, None),
        ("sm_90a", "sm_120", 13000, None),
        ("sm_80", "sm_89", 12020, None),
        ("sm_100f", "sm_103", 12020, None),
        ("sm_100", "sm_90", 12080, "JAX_OPS_GPU_ARCHS=sm_90a pip install"),
        ("sm_80", "sm_75", 12080, "need sm_80 or newer, and this is sm_75$"),
        ("sm_80", "sm_90", 12040, "driver has 12.4, and cannot compile its PTX.*=sm_90a pip"),
        ("sm_100a", "sm_103", 12040, "cannot compile its PTX"),
        ("sm_90a", "sm_90", 11080, "built with CUDA 12.8, but the driver has 11.8. Update"),
        ("gfx942:xnack-", "gfx942", 0, None),
        ("gfx942", "gfx90a", 0, "JAX_OPS_GPU_ARCHS=gfx90a pip install"),
    ],
)
def test_which_builds_serve_which_chips(monkeypatch, built, chip, driver, problem):
    monkeypatch.setattr(native, "architectures", lambda _: [chip])
    monkeypatch.setattr(native.extension, "gpu_platform", "a GPU")
    monkeypatch.setattr(native.extension, "gpu_architectures", [built])
    monkeypatch.setattr(native.extension, "gpu_driver_version", lambda: driver, raising=False)
    monkeypatch.setattr(native.extension, "gpu_toolkit_version", lambda: 12080, raising=False)
    found = native.why_no_kernels("a GPU")
    assert found is None if problem is None else re.search(problem, found)


def test_handlers_that_xla_no_longer_takes_leave_plain_jax():
    code = """
        import ctypes, _jax_ops, jax

        # A handler that does nothing reports version 0.0 of XLA's interface.
        handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)
        _jax_ops.targets = lambda: [("jax_ops_softmax", "cpu", jax.ffi.pycapsule(handler))]
        import jax_ops

        print(jax_ops.softmax(jax.numpy.zeros(2)))
    """
    result = python(code, JAX_PLATFORMS="cpu")
    assert result.stdout.strip() == "[0.5 0.5]", result.stderr
    assert result.stderr.count("--no-build-isolation") == 1


def test_the_kernels_are_built_for_the_oldest_jax_that_may_be_installed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    listed = [*settings["build-system"]["requires"], *settings["project"]["dependencies"]]
    versions = {r.name: [s.version for s in r.specifier] for r in map(Requirement, listed)}
    assert versions["jaxlib"] == versions["jax"]


def test_the_persistent_cache_tells_programs_and_builds_apart(tmp_path):
    """Under an automatic mesh, and with the setting that strips the partitioner from its key."""
    code = """
        import os, _jax_ops, jax, jax_ops, numpy as np

        _jax_ops.source_hash += os.environ["EDIT"]
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
        x = jax.device_put(np.arange(4, dtype="float32").reshape(2, 2), rows)
        calls = [lambda x, op=op: jax_ops.reduce(x, op, 1) for op in ("max", "min")]
        calls += [lambda x, e=e: jax_ops.layer_norm(x, epsilon=e) for e in (0, 0.75)]
        calls += [jax_ops.rms_norm, jax_ops.softmax]
        found = [np.asarray(jax.jit(lambda x: call(x))(x)).flat[-1] for call in calls]
        print(*(f"{value:.2f}" for value in found))
    """
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    runs = [python(code, **settings, EDIT=edit).stdout for edit in ("", "", "another build")]
    assert [run.count("cache_misses") for run in runs] == [6, 0, 6]
    assert {run.splitlines()[-1] for run in runs} == {"3.00 2.00 1.00 0.50 1.18 0.73"}
