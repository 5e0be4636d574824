"""Which GPUs to build for. CMake runs this, and reads a list: the vendor, then the chips."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SETTING = "JAX_OPS_GPU_ARCHS"
VENDORS = {
    "cuda": r"sm_([89]\d|\d{3})[af]?",
    "hip": r"gfx[0-9a-f]{3,4}(:(xnack|sramecc)[+-])*",
    "iluvatar": r"ivcore\d+",
    "metax": r"xcore\d+|hpcc",
    "moore": r"mp_\d+",
    "emulator": r"emulator",
}


def architectures() -> list[str]:
    named = re.split(r"[\s,;]+", os.environ.get(SETTING, "").strip().lower())
    chosen = [name for name in named if name] or _nvidia_chips() or _amd_chips()
    return [] if chosen == ["none"] else list(dict.fromkeys(chosen))


def vendor_of(chips: list[str]) -> str:
    for vendor, pattern in VENDORS.items():
        if all(re.fullmatch(pattern, chip) for chip in chips):
            return vendor if chips else ""
    sys.exit(
        f"{SETTING} is {','.join(chips)}; name one maker's architectures, such as "
        "sm_80,sm_90a (NVIDIA, from sm_80), gfx942 (AMD), ivcore11 (Iluvatar), xcore1000 or hpcc "
        "(MetaX) or mp_31 (Moore Threads); or none for the CPU alone"
    )


def oldest_toolkit(chips: list[str]) -> tuple[int, int]:
    """The first release of CUDA that can build for these chips."""

    def needed(chip: str) -> tuple[int, int]:
        number = int(chip.removeprefix("sm_").rstrip("af"))
        if number == 110:
            return 13, 0
        if number >= 100:
            return (12, 8) if number in (100, 101, 120) and not chip.endswith("f") else (12, 9)
        # Hopper's own kernels fetch a driver function by `cudaGetDriverEntryPointByVersion`.
        return (12, 5) if chip == "sm_90a" else (12, 0)

    return max(map(needed, chips), default=(12, 0))


def system_nvcc() -> str | None:
    """The first that is new enough. One that `CUDACXX` names must be."""
    oldest = oldest_toolkit(architectures())
    if named := shutil.which(os.environ.get("CUDACXX", "")):
        if _release(named) < oldest:
            sys.exit(
                f"CUDACXX is {named}, but this build needs CUDA {_dotted(oldest)} or newer; "
                "name another, or unset it to take the compiler from PyPI"
            )
        return named
    homes = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    found = filter(None, map(shutil.which, ["nvcc", *(f"{home}/bin/nvcc" for home in homes)]))
    return next((nvcc for nvcc in found if _release(nvcc) >= oldest), None)


def _release(nvcc: str) -> tuple[int, ...]:
    found = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
    return tuple(map(int, found.groups())) if found else ()


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def _nvcc() -> str:
    from_pypi = (Path(folder, "nvidia/cu13/bin/nvcc") for folder in sys.path)
    found = system_nvcc() or next((str(path) for path in from_pypi if path.exists()), None)
    return found or sys.exit(
        f"no nvcc of CUDA {_dotted(oldest_toolkit(architectures()))} or newer in CUDACXX, PATH, "
        "CUDA_HOME, /usr/local/cuda or the nvidia-cuda-nvcc package"
    )


def _nvidia_chips() -> list[str]:
    listed = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    numbers = sorted(
        int(major + minor) for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", listed)
    )
    # Hopper's own instructions need the suffix.
    return [f"sm_{number}{'a' if number == 90 else ''}" for number in numbers if number >= 80]


def _amd_chips() -> list[str]:
    listed = _output(f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/bin/rocm_agent_enumerator")
    return sorted(set(re.findall(r"gfx\w+", listed)) - {"gfx000"})  # That one is the CPU.


def _output(*command: str) -> str:
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


if __name__ == "__main__":
    chips = architectures()
    print(_nvcc() if sys.argv[1:] == ["nvcc"] else ";".join([vendor_of(chips), *chips]))
