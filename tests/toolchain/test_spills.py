"""The check of the GPU compilers' reports, which must be able to fail."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.host
SCRIPT = Path(__file__).parents[2] / ".ci/spills.py"
LINEAR = "_ZN7jax_ops11elementwise6linearIfLi3EEEvNS0_6LaunchE"
# It may spill 60 bytes, and the same kernel for float32 none.
GENERAL = (
    "_ZN7jax_ops11elementwise7generalINS0_14RealArithmeticINS0_12AccurateMathI{}EEEEEEvNS0_6LaunchE"
)
AMD_USAGE = {
    "ScratchSize [bytes/lane]": 0,
    "SGPRs Spill": 0,
    "VGPRs Spill": 0,
    "LDS Size [bytes/block]": 65536,
}


def amd(usage):
    lines = [f"Function Name: {LINEAR}", *(f"    {key}: {n}" for key, n in usage.items())]
    return "".join(
        f"gpu.cu:37:1: remark: {line} [-Rpass-analysis=kernel-resource-usage]\n" for line in lines
    )


def nvidia(symbol, spilled):
    return (
        f"ptxas info    : Compiling entry function '{symbol}' for 'sm_90a'\n"
        f"ptxas info    : Function properties for {symbol}\n"
        f"    8 bytes stack frame, {spilled} bytes spill stores, {spilled} bytes spill loads\n"
        "ptxas info    : Used 40 registers, used 1 barriers\n"
    )


def check(report):
    done = subprocess.run(
        [sys.executable, SCRIPT], input=report, capture_output=True, text=True, check=False
    )
    assert not done.stderr
    return done.returncode, done.stdout


@pytest.mark.parametrize("kernel", [amd(AMD_USAGE), nvidia(LINEAR, 0)], ids=["amd", "nvidia"])
def test_kernels_within_the_limits_pass(kernel):
    assert check(2 * kernel) == (0, "2 kernels compiled, 0 over a limit\n")


@pytest.mark.parametrize("resource", AMD_USAGE)
def test_an_amd_kernel_over_a_limit_fails(resource):
    status, said = check(amd(AMD_USAGE) + amd(AMD_USAGE | {resource: AMD_USAGE[resource] + 1}))
    assert status == 1 and resource in said and "1 over a limit" in said


def test_an_nvidia_kernel_that_spills_fails():
    status, said = check(nvidia(GENERAL.format("f"), 0) + nvidia(LINEAR, 4))
    assert status == 1 and "elementwise::linear<float, 3> spills 4 bytes" in said


@pytest.mark.parametrize(("dtype", "spilled", "status"), [("d", 60, 0), ("d", 64, 1), ("f", 4, 1)])
def test_an_allowance_has_a_ceiling_and_is_for_its_own_kernel(dtype, spilled, status):
    assert check(nvidia(GENERAL.format(dtype), spilled))[0] == status


@pytest.mark.parametrize(
    "report",
    ["", "ptxas info    : 0 bytes gmem\n", f"ptxas info    : Function properties for {LINEAR}\n"],
    ids=["empty", "no kernels", "cut short"],
)
def test_a_report_without_figures_fails(report):
    assert check(report)[0] == 1
