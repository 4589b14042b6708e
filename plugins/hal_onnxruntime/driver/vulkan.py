"""Asking Vulkan for its adapters. WebGPU takes a software one for a GPU that lacks a driver."""

import ctypes
import struct

_INSTANCE_CREATE_INFO, _CPU_TYPE = 1, 4
_MOST_ADAPTERS = 64
_PROPERTIES = struct.Struct("=16xI256s")  # The type and the name, after versions and ids.


def adapters() -> list[tuple[str, bool]]:
    """Each one's name and whether it is software, with hardware first."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    request = ctypes.create_string_buffer(struct.pack("=I", _INSTANCE_CREATE_INFO), 64)
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(_MOST_ADAPTERS)
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    handles, properties = (ctypes.c_void_p * _MOST_ADAPTERS)(), ctypes.create_string_buffer(4096)
    failed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0
    found = []
    for handle in [] if failed else handles[: count.value]:
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        kind, name = _PROPERTIES.unpack_from(properties)
        found.append((name.partition(b"\0")[0].decode(errors="replace"), kind == _CPU_TYPE))
    vulkan.vkDestroyInstance(instance, None)
    return sorted(found, key=lambda adapter: adapter[1])
