"""Training and search under `jax.distributed`, with the bytes that docs/transforms.md gives."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models.process import BATCH, CONFIG, QUERIES, ROWS, K

pytestmark = pytest.mark.host
DATA = VOCABULARY = 2


def check_training(found):
    assert found["has_kernels"]
    for loss, expected in found["losses"]:
        assert loss == pytest.approx(expected, rel=1e-5)
    assert found["losses"][-1][0] < found["losses"][0][0] - 0.1
    assert found["difference"] < 1e-5

    tokens, table = BATCH * CONFIG.positions // DATA, ROWS * CONFIG.width
    others = found["parameters"] - table
    summed = 4 * (others + 2 * table // VOCABULARY + tokens * (2 * CONFIG.width + 1))
    assert found["collectives"] == {
        # The margin is for a few scalars.
        "all-reduce": pytest.approx(summed, abs=64),
        "all-gather": 4 * 2 * tokens * VOCABULARY,
    }


def check_search(found):
    assert found["has_kernels"]
    assert found["difference"] == 0
    assert found["collectives"] == {"all-gather": 8 * QUERIES * K * DATA * VOCABULARY}


def test_two_processes_equal_one_device():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.models.process", str(port), str(number)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for number in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    for output in outputs:
        (found,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
        check_training(found["train"])
        check_search(found["search"])
