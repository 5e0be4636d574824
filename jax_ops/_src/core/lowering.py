"""Chooses between the kernel and plain JAX, and how the kernel meets the mesh."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_ops._src.core import automatic, native, partitioning, sharding
from jax_ops._src.core.partitioning import Function, Kernel
from jax_ops._src.core.signature import Axes


def lower(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[Any],
    axes: Axes,
    plain: Function,
    kernel: Kernel | None,
    identity: str,
) -> Any:
    """`identity` says what the kernel does, in the same words in every process."""
    ctx = ctx.replace(avals_in=[*map(sharding.unvarying, operand_types(ctx))])
    results = dict(zip(axes.results, ctx.avals_out, strict=True))
    function = plain
    if kernel is not None and 0 not in axes.sizes.values():
        ctx, function = _on_mesh(ctx, axes, results, plain, kernel, identity)

    def flat(*operands: Any) -> list[Any]:
        computed = function(dict(zip(axes.operands, operands, strict=True)))
        return [computed[name] for name in results]

    return mlir.lower_fun(flat, multiple_results=True)(ctx, *values)


def operand_types(ctx: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    return cast("Sequence[ShapedArray]", ctx.avals_in)


def platform_of(ctx: mlir.LoweringRuleContext, on_host: bool) -> str | None:
    """The platform whose kernels can serve this call, if there is one."""
    platform, *others = ctx.module_context.platforms
    # A GPU's plug-in compiles what is offloaded to the host, and our CPU targets are not its own.
    is_offloaded = on_host and platform != "cpu"
    if others or is_offloaded or ctx.module_context.lowering_parameters.for_export:
        return None
    has_dtypes = all(native.has_dtype(platform, aval.dtype) for aval in operand_types(ctx))
    return platform if native.has_kernels(platform) and has_dtypes else None


def _on_mesh(
    ctx: mlir.LoweringRuleContext,
    axes: Axes,
    results: Mapping[str, ShapedArray],
    plain: Function,
    kernel: Kernel,
    identity: str,
) -> tuple[mlir.LoweringRuleContext, Function]:
    context = ctx.module_context.axis_context
    mesh = sharding.mesh_of(operand_types(ctx))
    if isinstance(context, mlir.SPMDAxisContext):
        settled = {*context.manual_axes, *mesh.explicit_axes}
        if any(size > 1 and axis not in settled for axis, size in context.mesh.shape.items()):
            return ctx, plain  # XLA cannot call a partitioner inside a partly manual region.
    elif context.num_devices > 1 and (mesh.empty or mesh.auto_axes):
        devices = context.num_devices
        function = automatic.partitioned(kernel, axes, results, plain, devices, identity)
        return automatic.with_devices(ctx, devices), function
    if mesh.explicit_axes:
        return ctx, partitioning.under_explicit_mesh(kernel, axes, results)
    return ctx, lambda operands: kernel(operands, results, {})
