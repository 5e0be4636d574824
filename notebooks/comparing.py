"""Times a function and plots the result, for the notebooks."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import matplotlib.pyplot as plt

from jax_ops.bench.measure import seconds_per_call


def measure(function: Callable[..., Any], *arrays: Any) -> tuple[float, float]:
    """Milliseconds for a call, and MiB of temporary memory."""
    compiled = jax.jit(function).lower(*arrays).compile()
    milliseconds = 1e3 * seconds_per_call(lambda: compiled(*arrays), jax.block_until_ready)
    return milliseconds, compiled.memory_analysis().temp_size_in_bytes / 2**20


def compare(title: str, figures: Mapping[str, tuple[float, float]]) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(8, 2), layout="constrained")
    columns = zip(*figures.values(), strict=True)
    for panel, values, label in zip(panels, columns, ["ms", "temporary MiB"], strict=True):
        panel.bar_label(panel.barh(list(figures), values), fmt="{:,.2f}", padding=3)
        panel.set(xlabel=label, xlim=(0, 1.3 * max(values) or 1))
    figure.suptitle(f"{title}, on {jax.devices()[0].device_kind}")
    plt.show()
