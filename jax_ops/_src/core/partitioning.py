"""What each device does with its shard of a call, and how an explicit mesh runs that."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ops._src.core import layout, sharding
from jax_ops._src.core.checks import widened
from jax_ops._src.core.signature import Arrays, Axes, Shaped

Function = Callable[[Arrays], Arrays]
Kernel = Callable[[Arrays, Mapping[str, Shaped], sharding.Assignment], Arrays]
"""From one device's operands, the types of its results and how the axes are sharded, to results."""


@dataclass(frozen=True)
class Part:
    """One device's part of each axis."""

    assignment: sharding.Assignment
    sizes: Mapping[str, int]
    """Of the whole axes."""

    def padded_size(self, axis: str) -> int:
        """Of all the shards together, which is more than the axis has if they do not divide it."""
        shards = math.prod(map(jax.lax.axis_size, self.assignment.get(axis, ())))
        return -(-self.sizes[axis] // shards) * shards

    def without_padding(self, label: str, array: jax.Array, axis: int) -> jax.Array:
        """With zeros past the end of the whole axis, which the array has in place `axis`."""
        if self.padded_size(label) == self.sizes[label]:
            return array
        left = self.sizes[label] - self.first(label, array.shape[axis])
        return jnp.where(layout.places(array.shape, axis) < left, array, jnp.zeros_like(array))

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
class Shard(Part):
    """Where a kernel runs: on which part of each axis, and on what."""

    platform: str


@dataclass(frozen=True)
class Partition:
    operand_specs: dict[str, PartitionSpec]
    result_specs: dict[str, PartitionSpec]
    local: Function


def partition(
    kernel: Kernel,
    axes: Axes,
    results: Mapping[str, Shaped],
    mesh: AbstractMesh,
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
        name: () if name in axes.merged else sharding.axes_of(axes.reduced(name), assignment)
        for name in results
    }

    def local_type(name: str) -> Shaped:
        dtype = results[name].dtype
        if summed_over[name]:  # Round once, after the devices' sum.
            dtype = widened(dtype)
        return jax.ShapeDtypeStruct(shard.shape(name), dtype)

    def without_padding(name: str, operand: jax.Array) -> jax.Array:
        for axis, label in enumerate(axes.operands[name]):
            if label is not None and label in padded - unsharded:
                operand = Part(assignment, axes.sizes).without_padding(label, operand, axis)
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
