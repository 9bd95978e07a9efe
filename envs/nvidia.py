"""Asks NVIDIA's driver about its cards, and prints the answer as JSON.

envs/gpu.py runs this file in a process of its own, because a process that has started CUDA cannot be forked.

    python nvidia.py          the driver's CUDA version, and the cards that CUDA_VISIBLE_DEVICES leaves
    python nvidia.py UUID     the place of that card among EGL's devices, or null
"""

import ctypes
import json
import sys
from ctypes import byref, c_int, c_uint, c_void_p
from typing import Any

# From cuda.h and eglext.h.
CAPABILITY_MAJOR = 75
CAPABILITY_MINOR = 76
EGL_PLATFORM_DEVICE = 0x313F
EGL_DEVICE_UUID = 0x335C


def describe() -> dict[str, Any]:
    cuda = ctypes.CDLL("libcuda.so.1")
    version = c_int()
    count = c_int()
    cuda.cuDriverGetVersion(byref(version))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count))
    cards = [_card(cuda, index) for index in range(count.value)]
    return {"status": status, "cuda": version.value, "cards": cards}


def _card(cuda: ctypes.CDLL, index: int) -> dict[str, Any]:
    device = c_int()
    major = c_int()
    minor = c_int()
    name = ctypes.create_string_buffer(256)
    uuid = ctypes.create_string_buffer(16)
    cuda.cuDeviceGet(byref(device), index)
    cuda.cuDeviceGetAttribute(byref(major), CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(byref(minor), CAPABILITY_MINOR, device)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetUuid(uuid, device)
    return {"name": name.value.decode(), "capability": 10 * major.value + minor.value, "uuid": uuid.raw.hex()}


def egl_index(uuid: str) -> int | None:
    """EGL and CUDA number the cards differently, but give each the same UUID. The card must also be able to draw."""
    egl = ctypes.CDLL("libEGL.so.1")
    egl.eglGetProcAddress.restype = c_void_p

    def extension(name: str, result: type, *arguments: type) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)(egl.eglGetProcAddress(name.encode()))

    list_devices = extension("eglQueryDevicesEXT", c_uint, c_int, c_void_p, c_void_p)
    read_binary = extension("eglQueryDeviceBinaryEXT", c_uint, c_void_p, c_int, c_int, c_void_p, c_void_p)
    get_display = extension("eglGetPlatformDisplayEXT", c_void_p, c_uint, c_void_p, c_void_p)

    devices = (c_void_p * 10)()  # dm_control looks no further
    count = c_int()
    list_devices(len(devices), devices, byref(count))
    for index, device in enumerate(devices[: count.value]):
        found = ctypes.create_string_buffer(16)
        read_binary(device, EGL_DEVICE_UUID, len(found), found, byref(c_int()))
        if found.raw.hex() == uuid:
            display = c_void_p(get_display(EGL_PLATFORM_DEVICE, device, None))
            if egl.eglInitialize(display, None, None):
                return index
    return None


if __name__ == "__main__":
    print(json.dumps(egl_index(sys.argv[1]) if sys.argv[1:] else describe()))
