"""Reads a GPU compiler's report from standard input, and fails if a kernel spills registers.

For AMD the report is that of -Rpass-analysis=kernel-resource-usage, and a kernel also fails if it
has more shared memory than a chip. The emulator checks the share that is sized at launch.

For NVIDIA it is that of -Xptxas=-v, for sm_90a alone. Only the kernels in ALLOWED may spill.
"""

import re
import subprocess
import sys
from fnmatch import fnmatchcase

AMD_LIMITS = {
    "SGPRs Spill": 0,
    "VGPRs Spill": 0,
    "ScratchSize [bytes/lane]": 0,
    "LDS Size [bytes/block]": 64 << 10,
}

UNTIMED = "no benchmark row launches it"
# A pattern of the names that this script prints, the most bytes of spill stores, and why. In a
# tile, (Edges)0 is whole packs, (Edges)1 is cut packs, and (Edges)2 is a general tile.
ALLOWED = [
    ("matmul::warpgroups_general", 604, "its epilogue has more to keep than there are registers"),
    (
        "norm::forward_walk<Variant<Tile<float, 8, 4, (Edges)1>, *",
        24,
        "a row loads six weights again, which takes fewer instructions than making room for them",
    ),
    (
        "norm::backward<Variant<Tile<float, 8, 2, (Edges)0>, *, true>",
        4,
        "outside the loop over rows; finding the value again moves the spill into it",
    ),
    ("elementwise::general<*AccurateMath<double>>>", 60, UNTIMED),
    ("matmul::tiled_best<matmul::TiledLoop<double, *", 20, UNTIMED),
    ("norm::forward_quantized<Variant<Tile<float, 4, 2, (Edges)0>, float, float>>", 8, UNTIMED),
    ("norm::forward_staged<*<float, 4, 1, (Edges)0>, float, float>, true>", 32, UNTIMED),
    ("norm::forward_staged<*<float, 4, 1, (Edges)0>, BFloat16, float>, true>", 12, UNTIMED),
    ("norm::forward_sweep<*<float, 8, 4, (Edges)0>, *Float16, false>", 12, UNTIMED),
    ("reduce::softmax_backward<Variant<Tile<float, 4, 2, (Edges)2>, *", 8, UNTIMED),
    ("reduce::softmax_walk<Variant<Tile<double, 2, 2, (Edges)2>, *", 20, UNTIMED),
    ("reduce::softmax_walk<Variant<Tile<float, 8, 3, (Edges)0>, *", 12, UNTIMED),
]


def demangle(symbols: list[str]) -> list[str]:
    """Without the result, the parameters and the namespaces that most names share."""
    names = subprocess.check_output(["c++filt", "-p"], input="\n".join(symbols), text=True)
    return re.sub(r"jax_ops::(gpu::)?| (?=>)", "", names).splitlines()


def check_amd(report: str) -> tuple[int, list[str]]:
    """How many kernels the report has, and a line for each that fails."""
    kernels = report.split("Function Name: ")[1:]
    failures = []
    for kernel in kernels:
        used = dict(re.findall(r"remark: +([^:\n]+): (\d+)", kernel))
        if over := {key: used[key] for key, limit in AMD_LIMITS.items() if int(used[key]) > limit}:
            failures.append(f"{kernel.split()[0]} {over}")
    return len(kernels), failures


def check_nvidia(report: str) -> tuple[int, list[str]]:
    """As `check_amd`. A function that was not inlined counts as a kernel."""
    kernels = report.split("Function properties for ")[1:]
    names = demangle([kernel.split()[0] for kernel in kernels]) if kernels else []
    failures = []
    for name, kernel in zip(names, kernels, strict=True):
        spilled = re.search(r"(\d+) bytes spill stores", kernel)
        ceiling = next((most for pattern, most, _ in ALLOWED if fnmatchcase(name, pattern)), 0)
        if not spilled:
            failures.append(f"{name}: the report does not say what it spills")
        elif int(spilled[1]) > ceiling:
            failures.append(f"{name} spills {spilled[1]} bytes, and may spill {ceiling}")
    return len(kernels), failures


def main() -> int:
    report = sys.stdin.read()
    kernels, failures = (check_nvidia if "ptxas info" in report else check_amd)(report)
    print(*failures, f"{kernels} kernels compiled, {len(failures)} over a limit", sep="\n")
    return 1 if failures or not kernels else 0


if __name__ == "__main__":
    sys.exit(main())
