"""Finds machine code that touches the sums of a warpgroup product before it has waited for them.

The compiler does not know that the product goes on after its instruction, and may copy them there.
"""

import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path


def in_listing(listing):
    """The offending lines of a disassembly, along every path through its branches."""
    lines = [line.strip() for line in listing.splitlines()]
    labels = {line.removesuffix(":"): number for number, line in enumerate(lines)}
    # A state has the line, the sums of each group that may still run, and those of the open group.
    left, seen, found = [(0, (), frozenset())], set(), set()
    while left:
        number, groups, started = state = left.pop()
        if state in seen or number == len(lines):
            continue
        seen.add(state)
        line = lines[number]
        if product := re.search(r"[HI]GMMA\.64x(\d+)x\S+ R(\d+|Z)", line):
            if product[2] != "Z":  # The compiler ends an empty group with such a product.
                started |= {*range(int(product[2]), int(product[2]) + int(product[1]) // 2)}
            if "gsb0" in line:
                groups, started = (*groups[-3:], started), frozenset()
        elif wait := re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", line):
            groups = groups[::-1][: int(wait[1])][::-1]
        elif started.union(*groups) & {int(own) for own in re.findall(r"\bR(\d+)", line)}:
            found.add(number)
        if branch := re.search(r"BRA\S* .*`\((\S+)\)", line):
            left.append((labels[branch[1]], groups, started))
        if "@" in line or not re.search(r"\b(BRA `|EXIT)", line):
            left.append((number + 1, groups, started))
    return [lines[number] for number in sorted(found)]


def in_binary(code):
    """It needs the package nvidia-cuda-nvdisasm."""
    (nvdisasm,) = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        return in_listing(subprocess.check_output([nvdisasm, "--print-code", file.name], text=True))
