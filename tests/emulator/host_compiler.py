"""The emulator's run-time compiler: the host's own, which makes a shared library."""

import subprocess
import tempfile
from pathlib import Path

import _jax_ops

from jax_ops._src import compiler
from tests.emulator import profiles

TESTS = Path(__file__).parents[1]


class HostCompiler:
    def __init__(self):
        module = _jax_ops.__file__
        self._command = [
            *("g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-w"),
            # Or GCC 12 can take a loop's address for null, and then drop a call's stores.
            "-fno-ivopts",
            '-DJAX_OPS_VENDOR_HEADER="emulator/vendor.h"',
            *(f"-I{folder}" for folder in (compiler.HEADERS, TESTS, TESTS.parent / "cc")),
            *("-x", "c++", "-", "-x", "none", module),
        ]
        if "libasan" in subprocess.check_output(["ldd", module], text=True):
            self._command += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        headers = [path.read_text() for path in sorted(TESTS.glob("emulator/*.h"))]
        self.identity = repr((self._command, headers))

    def compile(self, source):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            command = [*self._command, "-o", library]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                raise compiler.CompileError(done.stderr)
            return compiler.Binary(library.read_bytes(), 0)


def target(profile):
    device = profiles.PROFILES[profile]
    chip = compiler.Chip(device.multiprocessors, device.shared_per_block)
    return compiler.Target(HostCompiler(), chip)
