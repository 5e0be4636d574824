"""Runs a kernel on each device's shard, under an explicit or an automatic mesh."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_ops._src.core import layout, sharding
from jax_ops._src.core.checks import accumulator
from jax_ops._src.core.signature import Arrays, Axes, Labels, Shaped

Function = Callable[[Arrays], Arrays]
Kernel = Callable[[Arrays, Mapping[str, Shaped], sharding.Assignment], Arrays]
"""From one device's operands, the types of its results and how the axes are sharded, to results."""


@dataclass(frozen=True)
class Shard:
    """Where a kernel runs: on what, and on which part of each axis."""

    platform: str
    assignment: sharding.Assignment
    sizes: Mapping[str, int]
    """Of the whole axes."""

    def padded_size(self, axis: str) -> int:
        """Of all the shards together, which is more than the axis has if they do not divide it."""
        shards = math.prod(map(jax.lax.axis_size, self.assignment.get(axis, ())))
        return -(-self.sizes[axis] // shards) * shards

    def sum(self, axis: str, part: jax.Array) -> jax.Array:
        mesh_axes = self.assignment.get(axis)
        return jax.lax.psum(part, mesh_axes) if mesh_axes else part

    def first(self, axis: str, size: int) -> Any:
        """The index in the whole axis at which this shard, of `size` elements, starts."""
        mesh_axes = self.assignment.get(axis)
        return jax.lax.axis_index(mesh_axes) * size if mesh_axes else 0

    def gather(self, axis: str, part: jax.Array, along: int) -> jax.Array:
        """Concatenates the parts that the shards of `axis` hold."""
        mesh_axes = self.assignment.get(axis)
        return jax.lax.all_gather(part, mesh_axes, axis=along, tiled=True) if mesh_axes else part


@dataclass(frozen=True)
class Partition:
    operand_specs: dict[str, PartitionSpec]
    result_specs: dict[str, PartitionSpec]
    local: Function


def partition(
    kernel: Kernel,
    axes: Axes,
    results: Mapping[str, Shaped],
    mesh: Mesh | AbstractMesh,
    specs: Mapping[str, PartitionSpec],
) -> Partition:
    """From the specs that the operands have: those they should have, and each device's work."""
    reduced = axes.mixed | {label for name in results for label in axes.reduced(name)}

    def shards(mesh_axes: sharding.MeshAxes) -> int:
        return math.prod(mesh.shape[axis] for axis in mesh_axes)

    # XLA pads an axis that the devices do not divide, and the padding must not reach a sum.
    wanted = sharding.assign(axes, specs)
    padded = {
        label for label in reduced & wanted.keys() if axes.sizes[label] % shards(wanted[label])
    }
    unsharded = axes.whole | (set() if axes.ignores_zeros else padded)
    assignment = {label: mesh_axes for label, mesh_axes in wanted.items() if label not in unsharded}
    sizes = {
        label: -(-size // shards(assignment.get(label, ()))) for label, size in axes.sizes.items()
    }
    shard = dataclasses.replace(axes, sizes=sizes)
    summed_over = {
        name: tuple(axis for label in axes.reduced(name) for axis in assignment.get(label, ()))
        if name not in axes.merged
        else ()
        for name in results
    }

    def local_type(name: str) -> Shaped:
        dtype = results[name].dtype
        if summed_over[name]:  # Round once, after the devices' sum.
            dtype = accumulator(dtype)
        return jax.ShapeDtypeStruct(shard.shape(name), dtype)

    def without_padding(name: str, operand: jax.Array) -> jax.Array:
        for axis, label in enumerate(axes.operands[name]):
            if label is not None and label in padded - unsharded:
                places = layout.places(operand.shape, axis)
                left = axes.sizes[label] - jax.lax.axis_index(assignment[label]) * sizes[label]
                operand = jnp.where(places < left, operand, jnp.zeros_like(operand))
        return operand

    def local(operands: Arrays) -> Arrays:
        operands = {name: without_padding(name, operand) for name, operand in operands.items()}
        parts = kernel(operands, {name: local_type(name) for name in results}, assignment)
        return {
            name: jax.lax.psum(part, summed_over[name]).astype(results[name].dtype)
            if summed_over[name]
            else part
            for name, part in parts.items()
        }

    return Partition(
        {name: sharding.spec_of(labels, assignment) for name, labels in axes.operands.items()},
        {name: sharding.spec_of(labels, assignment) for name, labels in axes.results.items()},
        local,
    )


def under_explicit_mesh(kernel: Kernel, axes: Axes, results: Mapping[str, Any]) -> Function:
    def function(operands: Arrays) -> Arrays:
        avals = {name: jax.typeof(operand) for name, operand in operands.items()}
        mesh = sharding.mesh_of(avals.values())
        specs = {name: aval.sharding.spec for name, aval in avals.items()}
        split = partition(kernel, axes, results, mesh, specs)
        shardings = {name: NamedSharding(mesh, spec) for name, spec in split.operand_specs.items()}
        mapped = jax.shard_map(
            split.local,
            mesh=mesh,
            in_specs=(split.operand_specs,),
            out_specs=split.result_specs,
            axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
            check_vma=False,
        )
        values = mapped(jax.reshard(operands, shardings))
        return {name: jax.reshard(values[name], aval.sharding) for name, aval in results.items()}

    return function


def under_automatic_mesh(
    kernel: Kernel, axes: Axes, results: Mapping[str, Shaped], plain: Function
) -> Function:
    """XLA calls back with the shardings that it chose. `plain` only supplies the result types."""

    def callback(mesh: Mesh, operands: tuple[dict[str, Any]], _: Any) -> tuple[Any, ...]:
        specs = {name: operands[0][name].sharding.spec for name in axes.operands}
        split = partition(kernel, axes, results, mesh, specs)
        result_shardings, operand_shardings = (
            {name: NamedSharding(mesh, spec) for name, spec in chosen.items()}
            for chosen in (split.result_specs, split.operand_specs)
        )

        def local(shards: Arrays) -> Arrays:
            # The caller's mesh is still set, but does not apply to one device's shards.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return split.local(shards)

        return mesh, local, result_shardings, (operand_shardings,)

    function = custom_partitioning(plain)
    function.def_partition(callback, sharding_rule=_sharding_rule(axes))
    return function


def with_devices(
    ctx: mlir.LoweringRuleContext, mesh: AbstractMesh, count: int
) -> mlir.LoweringRuleContext:
    """`custom_partitioning` wants a mesh and devices, which a lowering rule is not given.

    It only uses them to decode XLA's shardings, so any device will do. Without a mesh, one of the
    device count's prime factors can express the same tilings.
    """
    if mesh.empty:
        factors = _prime_factors(count)
        mesh = AbstractMesh(factors, tuple(f"factor{i}" for i in range(len(factors))))
    context = mlir.ShardingContext(count, (jax.devices()[0],) * count, mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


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


def _prime_factors(number: int) -> tuple[int, ...]:
    factor = next((p for p in range(2, number + 1) if number % p == 0), None)
    return () if factor is None else (factor, *_prime_factors(number // factor))
