"""AMD's run-time compiler, which comes with ROCm."""

import ctypes
import ctypes.util
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jax_ops._src.compiler.interface import HEADERS, Binary, CompileError, Missing


class Hiprtc:
    def __init__(self, chips: Sequence[str]) -> None:
        """For one architecture, such as `gfx942`."""
        if len(chips) > 1:
            raise Missing(
                f"hipRTC compiles for one of {chips}. Set HIP_VISIBLE_DEVICES to alike GPUs"
            )
        in_rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib").glob("libhiprtc.so*")
        name = min(in_rocm, default=None) or ctypes.util.find_library("hiprtc") or "libhiprtc.so"
        try:
            self._api = ctypes.CDLL(str(name))
        except OSError as error:
            raise Missing(
                f"hipRTC cannot be loaded ({error}). Install ROCm's HIP runtime, or set ROCM_PATH "
                "to its folder"
            ) from error
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._api.hiprtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self._options = [
            f"--offload-arch={chips[0]}",
            '-DJAX_OPS_VENDOR_HEADER="gpu/device/hip.h"',
            *("-std=c++17", "-O3", "-fgpu-flush-denormals-to-zero"),
            "-fno-hip-fp32-correctly-rounded-divide-sqrt",
            "-Rpass-analysis=kernel-resource-usage",
        ]
        # Its own version stays the same over many releases, and its file's name does not.
        release = os.path.basename(os.path.realpath(name))
        self.identity = f"hipRTC {major.value}.{minor.value} {release} {self._options}"

    def compile(self, source: str) -> Binary:
        api, program = self._api, ctypes.c_void_p()
        options = [option.encode() for option in (*self._options, f"-I{HEADERS}")]
        api.hiprtcCreateProgram(
            ctypes.byref(program), source.encode(), b"formula.hip", 0, None, None
        )

        def output(name: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(api, f"hiprtcGet{name}Size")(program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value + 1)
            getattr(api, f"hiprtcGet{name}")(program, buffer)
            return buffer.raw[: size.value]

        try:
            array = (ctypes.c_char_p * len(options))(*options)
            status = api.hiprtcCompileProgram(program, len(options), array)
            log = output("ProgramLog").decode(errors="replace")
            if status:
                raise CompileError(log)
            spilled = sum(map(int, re.findall(r"ScratchSize \[bytes/lane\]: (\d+)", log)))
            return Binary(output("Code"), spilled)
        finally:
            api.hiprtcDestroyProgram(ctypes.byref(program))
