"""Finds machine code that touches the sums of a warpgroup product before it has waited for them.

The compiler does not know that the product goes on after its instruction, and may copy them there.
"""

import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path


def in_listing(listing):
    """The offending lines of a disassembly. A product and its wait are in the order of the text."""
    busy, found = set(), []
    for line in listing.splitlines():
        if product := re.search(r"[HI]GMMA\.64x(\d+)x\S+ R(\d+)", line):
            busy |= {*range(int(product[2]), int(product[2]) + int(product[1]) // 2)}
        elif "WARPGROUP.DEPBAR.LE gsb0, 0x0" in line:
            busy = set()
        elif busy & {int(number) for number in re.findall(r"\bR(\d+)", line)}:
            found.append(line.strip())
    return found


def in_binary(code):
    """It needs the package nvidia-cuda-nvdisasm."""
    (nvdisasm,) = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        return in_listing(subprocess.check_output([nvdisasm, "--print-code", file.name], text=True))
