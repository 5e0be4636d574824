"""The devices that the emulator can be. Each has few multiprocessors, so that at small shapes
teams still walk several rows and reuse their stages."""

import ctypes

import _jax_ops


class Device(ctypes.Structure):
    """As in cc/gpu/host/device.h."""

    _fields_ = (
        ("lanes", ctypes.c_int),
        ("multiprocessors", ctypes.c_int),
        ("max_block_threads", ctypes.c_int),
        ("max_walk_threads", ctypes.c_int),
        ("threads_per_multiprocessor", ctypes.c_int),
        ("registers_per_multiprocessor", ctypes.c_int),
        ("shared_per_block", ctypes.c_int),
        ("shared_per_multiprocessor", ctypes.c_int),
        ("has_async_copy", ctypes.c_int),
        ("has_warpgroups", ctypes.c_int),
        ("resident_clusters", ctypes.c_int * 17),
    )


def _device(lanes, block, walk, shared_kib, *, async_copy=False, clusters=False):
    shared = shared_kib << 10
    resident = (ctypes.c_int * 17)(*[2 * clusters] * 17)
    return Device(
        lanes, 3, block, walk, block, 128 * walk, shared, shared, async_copy, False, resident
    )


PROFILES = {
    "hopper": _device(32, 1024, 512, 227, async_copy=True, clusters=True),
    "ada": _device(32, 1024, 512, 99, async_copy=True),
    "cdna": _device(64, 1024, 512, 64),
    "small": _device(64, 512, 512, 32),
    "rdna": _device(32, 1024, 512, 64),
    "iluvatar-1024": _device(64, 1024, 1024, 128),
    "iluvatar-2048": _device(64, 2048, 1024, 128),
    "iluvatar-4096": _device(64, 4096, 1024, 128),
    "metax": _device(64, 1024, 512, 64),
    "moore-128": _device(128, 1024, 512, 28),
    "moore-32": _device(32, 1024, 512, 192),
}


def emulate(name):
    ctypes.CDLL(_jax_ops.__file__).jax_ops_emulate(ctypes.byref(PROFILES[name]))
