"""NVIDIA's run-time compiler."""

import re
from collections.abc import Sequence
from typing import Any

from jax_ops._src.compiler.interface import HEADERS, Binary, CompileError, Missing


class Nvrtc:
    def __init__(self, chips: Sequence[str]) -> None:
        """For these architectures, such as `sm_90a`."""
        try:
            from cuda.bindings import nvrtc

            version = nvrtc.nvrtcVersion()[1:]
        except (ImportError, RuntimeError) as error:
            raise Missing(
                f"NVRTC cannot be loaded ({str(error).splitlines()[0]}). Run `pip install "
                '"cuda-bindings==13.*" "nvidia-cuda-nvrtc==13.*"`, or for CUDA 12 `pip install '
                '"cuda-bindings==12.*" nvidia-cuda-nvrtc-cu12`'
            ) from error
        self._api: Any = nvrtc
        oldest = min(int(re.sub(r"\D", "", chip)) for chip in chips)
        known = max(n for n in nvrtc.nvrtcGetSupportedArchs()[1] if n <= oldest)
        # The driver compiles PTX for a chip that is newer than NVRTC, or for several.
        self._makes_ptx = known != oldest or len(chips) > 1
        self._options = [
            f"--gpu-architecture={f'compute_{known}' if self._makes_ptx else chips[0]}",
            '-DJAX_OPS_VENDOR_HEADER="gpu/device/cuda.h"',
            *("--std=c++17", "--device-as-default-execution-space", "--device-int128"),
            # XLA's own division and square root are as approximate.
            *("--ftz=true", "--prec-div=false", "--prec-sqrt=false"),
            "--ptxas-options=--verbose",
            *["--no-cache"] * (version >= (12, 9)),  # Its own cache would start the driver.
        ]
        self.identity = f"NVRTC {version} {self._options}"

    def compile(self, source: str) -> Binary:
        api = self._api
        options = [option.encode() for option in (*self._options, f"--include-path={HEADERS}")]
        _, program = api.nvrtcCreateProgram(source.encode(), b"formula.cu", 0, [], [])

        def output(name: str) -> bytes:
            buffer = bytearray(getattr(api, f"nvrtcGet{name}Size")(program)[1])
            getattr(api, f"nvrtcGet{name}")(program, buffer)
            return bytes(buffer)

        try:
            (status,) = api.nvrtcCompileProgram(program, len(options), options)
            log = output("ProgramLog").decode(errors="replace").rstrip("\0")
            if status != api.nvrtcResult.NVRTC_SUCCESS:
                raise CompileError(log)
            spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
            return Binary(output("PTX" if self._makes_ptx else "CUBIN"), spilled)
        finally:
            api.nvrtcDestroyProgram(program)
