"""How a build chooses its GPUs, and what it says when it cannot."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.toolchain.stand_in_sdks import SDKS

pytestmark = pytest.mark.host
ROOT = Path(__file__).parents[2]
TOOLCHAIN = ROOT / "cc/toolchain"


def run(command, **settings):
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def choose(setting, **settings):
    return run([sys.executable, TOOLCHAIN / "gpu_choice.py"], JAX_OPS_GPU_ARCHS=setting, **settings)


def program(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\nprintf '{output}'\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("setting", "choice"),
    [
        ("none", ""),
        (" SM_80, sm_90a;sm_80 ", "cuda;sm_80;sm_90a"),
        ("gfx942:xnack- gfx1100", "hip;gfx942:xnack-;gfx1100"),
        ("ivcore11", "iluvatar;ivcore11"),
        ("hpcc", "metax;hpcc"),
        ("mp_22,mp_31", "moore;mp_22;mp_31"),
    ],
)
def test_named_architectures(setting, choice):
    result = choose(setting)
    assert (result.returncode, result.stdout.strip()) == (0, choice)


@pytest.mark.parametrize("setting", ["sm_75", "90", "sm_90a,gfx942", "none,sm_80"])
def test_a_wrong_setting_lists_what_would_do(setting):
    assert "name one maker's architectures" in choose(setting).stderr


def test_the_gpus_of_the_machine_are_found(tmp_path):
    settings = {"PATH": tmp_path, "ROCM_PATH": tmp_path}
    assert choose("", **settings).stdout.strip() == ""
    program(tmp_path / "bin/rocm_agent_enumerator", r"gfx000\ngfx90a\ngfx90a\n")
    assert choose("", **settings).stdout.strip() == "hip;gfx90a"
    program(tmp_path / "nvidia-smi", r"9.0\n7.5\n12.0\n9.0\n")
    assert choose("", **settings).stdout.strip() == "cuda;sm_90a;sm_120"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(
    ("chip", "variable", "compiler"),
    [
        ("gfx942", "ROCM_PATH", "llvm/bin/clang++"),
        *((s.chip, s.variable, s.compiler) for s in SDKS),
    ],
)
def test_a_missing_compiler_is_named(chip, variable, compiler, tmp_path):
    command = ["cmake", f"-DPython_EXECUTABLE={sys.executable}", "-P", TOOLCHAIN / "gpu.cmake"]
    result = run(command, JAX_OPS_GPU_ARCHS=chip, **{variable: tmp_path})
    assert result.returncode != 0
    assert str(tmp_path / compiler) in result.stderr
    assert variable in result.stderr


def test_only_vendor_headers_ask_who_the_maker_is():
    sources = [*ROOT.glob("cc/ops/**/*.*"), *ROOT.glob("cc/gpu/tile/*"), *ROOT.glob("cc/gpu/*.*")]
    assert sources
    assert [path.name for path in sources if "#if" in path.read_text()] == []


@pytest.mark.parametrize(
    ("chips", "release", "is_taken"),
    [
        ("sm_90a", "12.4", False),
        ("sm_90a", "12.5", True),
        ("sm_80,sm_89", "12.4", True),
        ("sm_80", "11.8", False),
        ("sm_80,sm_120", "12.6", False),
        ("sm_120", "12.10", True),
    ],
)
def test_a_toolkit_that_is_too_old_gives_way(chips, release, is_taken, tmp_path):
    for folder, own in [("system", release), ("home/bin", "13.0")]:
        program(tmp_path / folder / "nvcc", f"Cuda compilation tools, release {own}, V{own}.1")
    command = [sys.executable, TOOLCHAIN / "gpu_choice.py", "nvcc"]
    settings = {
        "JAX_OPS_GPU_ARCHS": chips,
        "PATH": tmp_path / "system",
        "CUDA_HOME": tmp_path / "home",
    }
    chosen = run(command, **settings, CUDACXX="").stdout.strip()
    assert chosen == str(tmp_path / ("system" if is_taken else "home/bin") / "nvcc")
    named = run(command, **settings, CUDACXX=tmp_path / "system/nvcc")
    assert ("needs CUDA 12." not in named.stderr) == is_taken
