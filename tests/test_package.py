"""Importing, the examples in the documentation, and XLA's caches."""

import doctest
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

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


def test_the_readme_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    result = python(example)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("built", "chip", "serves"),
    [
        ("sm_90a", "sm_90", True),
        ("sm_90a", "sm_120", True),
        ("sm_80", "sm_89", True),
        ("sm_100", "sm_90", False),
        ("gfx942:xnack-", "gfx942", True),
        ("gfx942", "gfx90a", False),
    ],
)
def test_which_builds_serve_which_chips(monkeypatch, built, chip, serves):
    monkeypatch.setattr(native, "_architectures", lambda _: [chip])
    monkeypatch.setattr(native.extension, "gpu_platform", "a GPU")
    monkeypatch.setattr(native.extension, "gpu_architectures", [built])
    monkeypatch.setattr(native.extension, "gpu_runtime_error", str, raising=False)
    problem = native.why_no_kernels("a GPU")
    assert problem is None if serves else f"JAX_OPS_GPU_ARCHS={chip} pip install" in problem


def test_the_persistent_cache_serves_an_automatic_mesh(tmp_path):
    code = """
        import jax, jax_ops, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
        x = jax.device_put(np.arange(32, dtype="float32").reshape(4, 8), rows)
        print(np.asarray(jax.jit(jax_ops.layer_norm)(x))[3, 0].round(3))
    """
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    first, second = (python(code, **settings).stdout for _ in range(2))
    assert "cache_misses" in first
    assert "cache_misses" not in second
    assert "-1.528" in first
    assert "-1.528" in second
