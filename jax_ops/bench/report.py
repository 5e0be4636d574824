"""The benchmark's table, JSON and chart."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import jax
from rich import box
from rich.table import Table

import jax_ops
from jax_ops.bench.measure import Ceilings, Measurement


def _setting(limits: Ceilings) -> str:
    return (
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}: "
        f"copy {limits.bytes_per_second / 1e9:,.1f} GB/s, "
        f"matrix product {limits.flops_per_second / 1e12:.3g} TFLOP/s"
    )


def table(measurements: Sequence[Measurement], limits: Ceilings) -> Table:
    peers = list(dict.fromkeys(name for m in measurements for name in m.peer_seconds))
    result = Table(title=_setting(limits), box=box.SIMPLE_HEAD, padding=0, pad_edge=False)
    result.add_column("case")
    headings = ["ms", "XLA ms", "× XLA", "ceiling", "MiB", "XLA MiB", *(f"{p} ms" for p in peers)]
    for heading in headings:
        result.add_column(f" {heading}", justify="right", no_wrap=True)

    def milliseconds(seconds: float | None) -> str:
        return "–" if seconds is None else f" {seconds * 1e3:.3f}"

    for m in measurements:
        result.add_row(
            m.name,
            milliseconds(m.seconds),
            milliseconds(m.xla_seconds),
            f"{m.xla_seconds / m.seconds:.2f}" if m.xla_seconds else "–",
            f"{m.floor_seconds / m.seconds:.0%}" if m.floor_seconds else "–",
            f"{m.temporary_bytes / 2**20:.0f}",
            "–" if m.xla_temporary_bytes is None else f"{m.xla_temporary_bytes / 2**20:.0f}",
            *(milliseconds(m.peer_seconds.get(peer)) for peer in peers),
        )
    result.caption = "ceiling: speed as a share of the device's; MiB: temporary memory"
    return result


def write_json(path: Path, measurements: Sequence[Measurement], limits: Ceilings) -> None:
    record = {
        "device": jax.devices()[0].device_kind,
        "versions": {"jax": jax.__version__, "jax_ops": jax_ops.__version__},
        "ceilings": dataclasses.asdict(limits),
        "cases": [dataclasses.asdict(m) for m in measurements],
    }
    path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def write_plot(path: Path, measurements: Sequence[Measurement], limits: Ceilings) -> None:
    from matplotlib.figure import Figure

    raced = [(m, m.xla_seconds) for m in measurements if m.xla_seconds]
    figure = Figure(figsize=(9, 1.5 + 0.24 * len(raced)), layout="constrained")
    axes = figure.subplots()
    names = [m.name for m, _ in raced]
    axes.barh(names, [xla / m.seconds for m, xla in raced], label="jax_ops")
    ceilings = {m.name: xla / m.floor_seconds for m, xla in raced if m.floor_seconds}
    axes.plot([*ceilings.values()], [*ceilings], "k|", markersize=10, label="ceiling")
    axes.axvline(1, color="gray", linewidth=1)
    axes.set(xlabel="speed relative to XLA", ylim=(len(names) - 0.5, -0.5))
    figure.suptitle(_setting(limits), fontsize="medium")
    axes.legend()
    figure.savefig(path, dpi=120)
