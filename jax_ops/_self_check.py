"""`python -m jax_ops`: what is installed, and whether each operation agrees with its reference."""

import functools
import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops._src.core.native import extension

Shapes = list[tuple[int, ...]]
_ROWS, _ROW = (33, 770), (770,)
_FACTORS: Shapes = [(33, 40), (40, 770)]
_EXAMPLES: dict[str, tuple[Shapes, dict[str, Any]]] = {
    "rms_norm": ([_ROWS, _ROW], {}),
    "layer_norm": ([_ROWS, _ROW, _ROW], {}),
    "add_rms_norm": ([_ROWS, _ROWS, _ROW], {}),
    "add_layer_norm": ([_ROWS, _ROWS, _ROW, _ROW], {}),
    "matmul_reduce": (_FACTORS, {"op": ("max", "logsumexp"), "precision": "highest"}),
    "matmul_softmax": (_FACTORS, {"scale": 0.1, "precision": "highest"}),
    "matmul_layer_norm": (_FACTORS, {"precision": "highest"}),
    "permute": ([(33, 40, 7)], {"order": "abc->cab", "unary": "tanh"}),
    "elementwise": ([(33, 40), (40, 33)], {"spec": "ab,ba->ab", "scales": (2, 3)}),
    "reduce": ([_ROWS], {"op": ("var", "logsumexp"), "axis": 0}),
    "softmax": ([_ROWS], {}),
    "log_softmax": ([_ROWS], {}),
    "block_ptr": ([_ROWS], {"block_shape": (8, 64), "offsets": [[-3, 740], [1, 700]]}),
    "matmul_top_k": (_FACTORS, {"k": 5, "precision": "highest"}),
    "nearest_neighbors": ([(33, 40), (770, 40)], {"k": 5}),
    "pairwise": (
        [(2100, 3), (2050, 3)],
        {"spec": lambda x, y: jnp.cos(x @ y), "precision": "highest"},
    ),
    "dot_product_attention": ([(1500, 4, 24)] * 3, {"is_causal": True, "precision": "highest"}),
    "linear_cross_entropy": (
        _FACTORS,
        {"labels": np.arange(33), "reduction": "mean", "precision": "highest"},
    ),
}


def _value_and_gradients(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    def floats(*arrays: jax.Array) -> list[jax.Array]:
        found = function(*arrays)
        if isinstance(found, jax_ops.BlockPtr):
            found = found.advance(1).store(found.load()).array
        if isinstance(found, jax_ops.Pairwise):
            found = found @ arrays[1]
        return [leaf.astype(jnp.float32) for leaf in jax.tree.leaves(found)]

    value, pullback = jax.vjp(floats, *arrays)
    waves = jax.tree.map(
        lambda v: jnp.cos(jnp.arange(v.size, dtype=v.dtype)).reshape(v.shape), value
    )
    return value, pullback(waves)


def _check(name: str, device: Any) -> bool:
    shapes, options = _EXAMPLES[name]
    rng = np.random.default_rng(0)
    arrays = jax.device_put([rng.standard_normal(shape, np.float32) for shape in shapes], device)
    named = {key: value for key, value in options.items() if key != "spec"}
    spec = [options["spec"]] if "spec" in options else []
    ours, plain = (
        jax.jit(
            functools.partial(_value_and_gradients, functools.partial(function, *spec, **named))
        )
        .lower(*arrays)
        .compile()
        for function in (getattr(jax_ops, name), getattr(jax_ops.reference, name))
    )
    pairs = zip(jax.tree.leaves(ours(*arrays)), jax.tree.leaves(plain(*arrays)), strict=True)
    error = np.max([np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b) for a, b in pairs])
    how = "kernel" if 'custom_call_target="jax_ops_' in str(ours.as_text()) else "plain JAX"
    agrees = bool(error < 1e-4)
    print(f"  {name:<24}{how:<11}error {error:.1e}  {'ok' if agrees else 'MISMATCH'}")
    return agrees


def run() -> int:
    print(
        f"jax_ops {jax_ops.__version__}, jax {jax.__version__}, "
        f"jaxlib {importlib.metadata.version('jaxlib')}, Python {platform.python_version()}"
    )
    built = f"cpu ({', '.join(extension.cpu_instruction_sets())})"
    if extension.gpu_vendor:
        built += f", {extension.gpu_vendor} ({', '.join(extension.gpu_architectures)})"
    print(f"back ends: {built}")
    results = []
    for backend in dict.fromkeys([jax.default_backend(), *_cpu_if_available()]):
        devices = jax.local_devices(backend=backend)
        print(f"{backend}: {len(devices)} × {devices[0].device_kind}")
        results += [_check(name, devices[0]) for name in _EXAMPLES]
    return 0 if all(results) else 1


def _cpu_if_available() -> list[str]:
    chosen = jax.config.jax_platforms
    return ["cpu"] if not chosen or "cpu" in chosen.split(",") else []
