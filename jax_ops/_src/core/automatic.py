"""Runs a kernel on each device's shard under an automatic mesh, whose shardings XLA chooses."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ops._src.core import native, sharding
from jax_ops._src.core.partitioning import Function, Kernel, Partition, partition
from jax_ops._src.core.signature import Arrays, Axes, Labels, Shape, Shaped

_NO_MESH = AbstractMesh((), ())


def partitioned(
    kernel: Kernel,
    axes: Axes,
    results: Mapping[str, Shaped],
    plain: Function,
    devices: int,
    identity: str,
) -> Function:
    """XLA calls back with the shardings that it chose. `plain` only supplies the result types.

    The module then holds only a pointer to the callback, which JAX may strip from its cache's key.
    So the call also carries a hash of the build and of `identity`, which must say all that the
    kernel does beyond the types of its operands and results.
    """
    has_x64 = jax.enable_x64.value

    def decide(operands: Mapping[str, Any]) -> tuple[AbstractMesh, Partition]:
        mesh, specs = _decoded({n: operands[n] for n in sharding.by_rank(axes)}, devices)
        return mesh, partition(kernel, axes, results, mesh, specs)

    def placed(mesh: AbstractMesh, specs: Mapping[str, PartitionSpec]) -> dict[str, NamedSharding]:
        return {name: NamedSharding(mesh, spec) for name, spec in specs.items()}

    def callback(_: Any, operands: tuple[Mapping[str, Any]], __: Any) -> tuple[Any, ...]:
        mesh, split = decide(*operands)

        def local(shards: Arrays) -> Arrays:
            # This runs while compiling, under whatever settings that thread then has.
            with jax.sharding.use_abstract_mesh(_NO_MESH), jax.enable_x64(has_x64):
                return split.local(shards)

        return mesh, local, placed(mesh, split.result_specs), (placed(mesh, split.operand_specs),)

    def result_shardings(_: Any, operands: tuple[Mapping[str, Any]], __: Any) -> Any:
        """GSPMD, the partitioner before Shardy, asks for these in place of a rule."""
        mesh, split = decide(*operands)
        return placed(mesh, split.result_specs)

    function = custom_partitioning(plain)
    function.def_partition(
        callback, result_shardings, decode_shardings=False, sharding_rule=_sharding_rule(axes)
    )
    digest = hashlib.sha256(f"{native.build_identity()} {identity}".encode()).hexdigest()

    def identified(operands: Arrays) -> Arrays:
        with set_xla_metadata(jax_ops=digest[:32]):
            return function(operands)

    return identified


def with_devices(ctx: mlir.LoweringRuleContext, count: int) -> mlir.LoweringRuleContext:
    """`custom_partitioning` wants devices, which a lowering rule is not given. It only counts them,
    so any will do."""
    context = mlir.ShardingContext(count, (jax.devices()[0],) * count, None)
    callbacks = _Callbacks()
    ctx.module_context.add_keepalive(callbacks)
    module_context = ctx.module_context.replace(axis_context=context, keepalives=callbacks)
    return ctx.replace(module_context=module_context)


class _Callbacks(list[Any]):
    """JAX keeps a partitioner's callbacks alive with the executable, and would fail to pickle them
    when it is serialized. Only compiling needs them, so they are left out."""

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return list, ()


def _sharding_rule(axes: Axes) -> str:
    """An axis that broadcasts or must be whole gets a factor of its own, so nothing flows by it."""

    def side(arrays: Mapping[str, Labels], role: str) -> str:
        return ", ".join(
            " ".join(
                f"{role}_{name}_{axis}" if label is None or label in axes.whole else label
                for axis, label in enumerate(arrays[name])
            )
            for name in sorted(arrays)  # JAX flattens a dictionary in this order.
        )

    return f"{side(axes.operands, 'operand')} -> {side(axes.results, 'result')}"


def _decoded(
    operands: Mapping[str, Any], devices: int
) -> tuple[AbstractMesh, dict[str, PartitionSpec]]:
    """A mesh, and the operands' shardings as specs on it.

    The user's meshes are not known here, and there may be several. But a mesh of the device count's
    prime factors, in the right order, can express any tiling of one of them. Earlier operands have
    the first say in that order, and an axis that it cannot express is left to be gathered.
    """
    tiles = {name: _tiles(like, devices) for name, like in operands.items()}

    def expressed(factors: Shape) -> list[bool]:
        return [_digits(held, factors) is not None for own in tiles.values() for held in own]

    factors = max(_factorizations(devices), key=expressed)
    names = tuple(f"factor{number}" for number in range(len(factors)))
    return AbstractMesh(factors, names), {
        name: PartitionSpec(*(tuple(names[d] for d in _digits(t, factors) or ()) for t in own))
        for name, own in tiles.items()
    }


def _tiles(like: Any, devices: int) -> np.ndarray:
    """For each of an array's axes, the number of the tile that each device holds."""
    rank = len(like.shape)
    tiling = like.sharding and like.sharding._to_xla_hlo_sharding(rank)
    if not tiling or not tiling.is_tiled():
        return np.zeros((rank, devices), int)
    places = np.argsort(tiling.tile_assignment_devices())
    return np.array(np.unravel_index(places, tiling.tile_assignment_dimensions()))[:rank]


def _digits(tiles: np.ndarray, factors: Shape) -> list[int] | None:
    """The mesh axes, major first, whose coordinates spell each device's tile, if any do."""
    weights = [tiles[math.prod(factors[axis + 1 :])] for axis in range(len(factors))]
    used = sorted(np.flatnonzero(weights).tolist(), key=lambda axis: -weights[axis])
    spelled = np.zeros(factors, int)
    for axis in used:
        spelled = spelled * factors[axis] + np.indices(factors)[axis]
    return used if np.array_equal(spelled.ravel(), tiles) else None


def _factorizations(number: int) -> Iterator[Shape]:
    """Every order of its prime factors."""
    if number == 1:
        yield ()
    primes: list[int] = []
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % prime for prime in primes):
            primes.append(factor)
            yield from ((factor, *rest) for rest in _factorizations(number // factor))
