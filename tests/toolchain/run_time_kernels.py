"""Compiles formulas and their derivatives with a real run-time compiler, and fails if one spills,
or reads a product too early.

usage: python -m tests.toolchain.run_time_kernels CHIP...
It needs no GPU, and any build of jax_ops will do.
"""

import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops._src import compiler
from jax_ops._src.compiler.hiprtc import Hiprtc
from jax_ops._src.compiler.nvrtc import Nvrtc
from jax_ops._src.core import native
from jax_ops._src.pairs import launch
from jax_ops._src.pairs.instance import Instance
from tests.toolchain import early_reads


def near(x, y):
    return -jnp.sum((x - y) ** 2)


def gaussian(x, y):
    return jax_ops.pairwise(lambda x, y: jnp.exp(near(x, y)), x, y) @ y


def softmin(x, y):
    return jax_ops.pairwise(lambda x, y: 20 * near(x, y), x, y).reduce("logsumexp", 1)


def attention(x, y):
    def side(z):
        return z, jnp.arange(len(z), dtype=jnp.int32)

    scores = jax_ops.pairwise(
        lambda q, k: q[0] @ k[0], side(x), side(y), where=lambda q, k: q[1] >= k[1]
    )
    return scores.softmax() @ y


def heads(x, y):
    query, key = x.reshape(2, -1, 4, x.shape[1]), y.reshape(2, -1, 4, y.shape[1])
    return jax_ops.dot_product_attention(query, key, key[::-1], is_causal=True)


def biased(x, y):
    """Grouped heads against a cache, with a shared bias and a table, which are made from `y`."""
    query, key = x.reshape(16, 256, 4, -1), y.reshape(16, 256, 4, -1)[:, :, :2]
    bias, table = y[:1024].reshape(256, 256), y[0].astype(jnp.float32)
    return jax_ops.dot_product_attention(
        *(query, key, key[::-1], bias),
        key_value_seq_lengths=jnp.arange(16),
        score_fn=lambda z, _, i, j: z + table[(i - j) & 63],
    )


def tangent(x, y):
    """Its kernel has two products of one shape, which the compiler puts in the same registers."""

    def softmin(x):
        def score(x, y):
            return jax.nn.softplus(x @ y) / 3

        kept = jnp.arange(len(y)) != 3
        scores = jax_ops.pairwise(score, x[:64], y, where=kept, precision="highest")
        return scores.reduce("logsumexp", 1)

    return jax.jvp(softmin, (x,), (y,))[1]


def search(x, y):
    matrix = jax_ops.pairwise(near, x, y)
    return matrix.top_k(10)[0], matrix.reduce("max", 1)


def siglip(x, y):
    return jax_ops.pairwise(lambda x, y: jax.nn.softplus(x @ y), x, y).reduce("sum", None)


def forces(x, y):
    def energy(x):
        return jax_ops.pairwise(lambda x, y: (0.1 - near(x, y)) ** -3, x, y).reduce("sum", None)

    return jax.grad(energy)(x)


PROGRAMS = [
    *((heads, 128, "bfloat16"), (heads, 64, "float32")),
    *((gaussian, 3, "float32"), (gaussian, 16, "float32"), (gaussian, 2, "float64")),
    *((softmin, 3, "float32"), (softmin, 64, "float32"), (forces, 3, "float32")),
    *((attention, 64, "bfloat16"), (attention, 128, "float32"), (attention, 40, "float16")),
    *((search, 3, "float32"), (search, 100, "float32"), (siglip, 264, "bfloat16")),
]
ON_HOPPER = [(tangent, 37, "float32"), (biased, 64, "bfloat16")]
"""Elsewhere these spill up to 100 bytes, since the portable loop has no narrower tile."""


class Timed:
    """With no cache."""

    def __init__(self, chip):
        self._compiler = Hiprtc([chip]) if chip.startswith("gfx") else Nvrtc([chip])
        shared_kib = 64 if chip.startswith("gfx") else 227 if chip == "sm_90a" else 99
        self.chip = compiler.Chip(132, shared_kib << 10, chip == "sm_90a")
        self.seconds, self.spills = 0, []

    def compiled(self, source, _):
        start = time.process_time()
        binary = self._compiler.compile(source)
        self.seconds += time.process_time() - start
        self.spills.append(binary.spilled_bytes)
        return binary


def check(chip, function, width, dtype):
    """Each kernel's seconds, with every loop that was tried, its spills and its early reads."""
    target, kernels, call = Timed(chip), [], Instance.call

    def recorded(self, loop, code):
        too_early = early_reads.in_binary(code) if target.chip.has_warpgroups else []
        kernels.append((round(target.seconds, 1), target.spills[-1], len(too_early)))
        target.seconds = 0
        return call(self, loop, code)

    def with_gradients(x, y):
        value, pull = jax.vjp(function, x, y)
        return value, pull(value)

    with (
        mock.patch.object(launch, "avoids_small_kernels", False),
        mock.patch.object(native, "runs_gpu_kernels", lambda _: True),
        mock.patch.object(compiler, "target", lambda _: target),
        mock.patch.object(Instance, "call", recorded),
    ):
        jax.jit(with_gradients).lower(*[jax.ShapeDtypeStruct((16384, width), dtype)] * 2)
    passed = bool(kernels) and not any(spilled or early for _, spilled, early in kernels)
    print(
        "ok    " if passed else "FAILED", chip, function.__name__, width, dtype, kernels, flush=True
    )
    return passed


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    passed = [check(chip, *program) for chip in sys.argv[1:] for program in PROGRAMS]
    passed += [check("sm_90a", *program) for program in ON_HOPPER if "sm_90a" in sys.argv]
    sys.exit(not (passed and all(passed)))
