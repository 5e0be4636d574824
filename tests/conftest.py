import hashlib
import os
from collections import defaultdict

# Several workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The workers have a core each already.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
# The hub's client raises OverflowError for a timeout past 24 days, as a mirror may ask for.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

import _jax_ops
import hypothesis
import jax
import pytest

from tests.emulator import profiles

jax.config.update("jax_num_cpu_devices", 6)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

from jax_ops._src import compiler  # noqa: E402
from jax_ops._src.pairs import launch  # noqa: E402
from tests.emulator import host_compiler  # noqa: E402
from tests.support import EMULATED  # noqa: E402  It starts JAX's back end.

launch.avoids_small_kernels = False

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate",
        choices=profiles.PROFILES,
        default="hopper",
        help="the device that an emulator build pretends to be",
    )
    parser.addoption(
        "--part",
        default="1/1",
        metavar="I/N",
        help="run only the Ith of N parts, each a sample from all over the suite",
    )
    parser.addoption(
        "--seed",
        default="",
        help="any text, such as a commit, that chooses the parts, the variants and the mixtures",
    )
    parser.addoption(
        "--every-combination",
        action="store_true",
        help="run each variant of a contract test on every operation, not on one in four",
    )
    parser.addoption(
        "--optimize",
        action="store_true",
        help="let LLVM optimize XLA's own loops on the CPU, as it does for users",
    )


def pytest_configure(config):
    # Kernels that are compiled at run time stay out of the user's own cache.
    os.environ.setdefault("JAX_OPS_CACHE_DIR", str(config.rootpath / "build" / "kernels"))
    compiler.FINDERS["emulator"] = lambda *_: host_compiler.target(config.getoption("emulate"))


def pytest_collection_modifyitems(config, items):
    def number(text):
        return int.from_bytes(hashlib.sha256(f"{config.getoption('seed')}{text}".encode()).digest())

    if not config.getoption("every_combination"):
        _share_out_variants(items, number("variants"))
    part, parts = map(int, config.getoption("part").split("/"))
    items[:] = [item for item in items if number(item.nodeid) % parts == part - 1]


def _share_out_variants(items, first_turn):
    """Each operation meets every contract test, and the operations share out its variants."""
    variants = defaultdict(lambda: defaultdict(list))
    for item in items:
        if item.path.parent.name == "contract" and "op" in item.fixturenames:
            variants[item.function][item.callspec.params["op"].name].append(item)
    dropped = {
        item
        for by_operation in variants.values()
        for turn, own in enumerate(by_operation.values(), first_turn)
        for number, item in enumerate(own)
        if (number + turn) % min(len(own), 4)
    }
    items[:] = [item for item in items if item not in dropped]


def pytest_report_header(config):
    emulated = f", emulating {config.getoption('emulate')}" if EMULATED else ""
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}{emulated}"


@pytest.fixture(autouse=True)
def _quick_compilation(request):
    """Compiling takes most of the suite's time. XLA's passes over the HLO run either way."""
    optimizes = request.config.getoption("optimize") or request.node.get_closest_marker("large")
    jax.config.update(
        "jax_disable_most_optimizations", jax.default_backend() == "cpu" and not optimizes
    )


@pytest.fixture(autouse=True)
def _emulated_device(request):
    if EMULATED:
        if request.node.get_closest_marker("large") or request.node.get_closest_marker("host"):
            pytest.skip("not for the emulator")
        profiles.emulate(request.config.getoption("emulate"))


def pytest_generate_tests(metafunc):
    if "every_path" in metafunc.fixturenames:
        on_cpu = jax.default_backend() == "cpu" and not EMULATED
        paths = _jax_ops.cpu_instruction_sets() if on_cpu else ["native", "portable"]
        metafunc.parametrize("every_path", paths[:1] if EMULATED else paths, indirect=True)


@pytest.fixture
def every_path(request):
    """Runs a test on each instruction set of the CPU, or with and without Hopper's own paths."""
    if request.param == "native":
        yield
    elif request.param == "portable":
        _jax_ops.use_portable_gpu_paths(True)
        jax.clear_caches()  # A product that was lowered for Hopper's loop runs on no other.
        yield
        _jax_ops.use_portable_gpu_paths(False)
    else:
        _jax_ops.use_cpu_instruction_set(request.param)
        yield
        _jax_ops.use_cpu_instruction_set(_jax_ops.cpu_instruction_sets()[0])
