"""The calls into CUDA's driver that torch does not offer: streams outside its pool, and memory that processes share.

torch shares memory by CUDA's older IPC calls, under which it is undefined what a reader meets once the owner has died.
Memory from `cuMemCreate` lives for as long as any process maps it, whatever the settings of torch's allocator.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache

LIBRARY = "libcuda.so.1"

# As in cuda.h
_STREAM_NON_BLOCKING = 1
_ALLOCATION_TYPE_PINNED = 1
_HANDLE_TYPE_FILE_DESCRIPTOR = 1
_LOCATION_TYPE_DEVICE = 1
_ACCESS_READ_WRITE = 3

_NO_FLAGS = c_uint64(0)


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("windows_only", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


class DriverError(RuntimeError):
    pass


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)


def _call(function: str, *arguments: object) -> None:
    """A plain integer is passed as a C int, so whatever is wider must come with its type."""
    if status := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        raise DriverError(f"{function} failed with {name.value.decode() if name.value else status}")


@cache
def _primary_context(gpu: int) -> c_void_p:
    """The one that torch uses."""
    device, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextmanager
def _on(gpu: int) -> Iterator[None]:
    """A new thread has no context, and unlike torch's calls, the driver's do not give it one."""
    _call("cuCtxPushCurrent_v2", _primary_context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def create_stream(gpu: int, priority: int) -> int:
    """It neither waits for the default stream nor holds that up."""
    stream = c_void_p()
    with _on(gpu):
        _call("cuStreamCreateWithPriority", byref(stream), c_uint(_STREAM_NON_BLOCKING), priority)
    assert stream.value
    return stream.value


def copy(gpu: int, target: int, source: int, nbytes: int, stream: int) -> None:
    """Between two addresses on the device. Returns when the bytes are there."""
    with _on(gpu):
        _call("cuMemcpyDtoDAsync_v2", c_uint64(target), c_uint64(source), c_size_t(nbytes), c_void_p(stream))
        _call("cuStreamSynchronize", c_void_p(stream))


class SharedMemory:
    """Device memory at `address`, which another process on that GPU can map through `descriptor`."""

    def __init__(self, gpu: int, nbytes: int, descriptor: int | None) -> None:
        """Without a descriptor, it makes new memory. One that is given is closed with it, or if this fails."""
        self._gpu = gpu
        self._size = c_size_t(nbytes)
        self._location = _Location(_LOCATION_TYPE_DEVICE, gpu)
        with ExitStack() as undo:
            if descriptor is not None:
                undo.callback(os.close, descriptor)
            with _on(gpu), ExitStack() as undo_on_gpu:
                if descriptor is None:
                    handle = self._create(undo_on_gpu)
                    descriptor = self._export(handle)
                    undo.callback(os.close, descriptor)
                else:
                    handle = self._import(descriptor, undo_on_gpu)
                self.descriptor = descriptor
                self.address = self._map(handle, undo_on_gpu)
                self._undo_on_gpu = undo_on_gpu.pop_all()
            undo.pop_all()

    def _create(self, undo: ExitStack) -> c_uint64:
        handle = c_uint64()
        properties = _AllocationProperties(_ALLOCATION_TYPE_PINNED, _HANDLE_TYPE_FILE_DESCRIPTOR, self._location)
        _call("cuMemCreate", byref(handle), self._size, byref(properties), _NO_FLAGS)
        undo.callback(_call, "cuMemRelease", handle)
        return handle

    def _export(self, handle: c_uint64) -> int:
        descriptor = c_int()
        _call("cuMemExportToShareableHandle", byref(descriptor), handle, _HANDLE_TYPE_FILE_DESCRIPTOR, _NO_FLAGS)
        return descriptor.value

    def _import(self, descriptor: int, undo: ExitStack) -> c_uint64:
        handle = c_uint64()
        # The descriptor takes the place of the pointer.
        _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _HANDLE_TYPE_FILE_DESCRIPTOR)
        undo.callback(_call, "cuMemRelease", handle)
        return handle

    def _map(self, handle: c_uint64, undo: ExitStack) -> int:
        address, size = c_uint64(), self._size
        any_alignment, anywhere, from_the_start = c_size_t(0), c_uint64(0), c_size_t(0)
        _call("cuMemAddressReserve", byref(address), size, any_alignment, anywhere, _NO_FLAGS)
        undo.callback(_call, "cuMemAddressFree", address, size)
        _call("cuMemMap", address, size, from_the_start, handle, _NO_FLAGS)
        undo.callback(_call, "cuMemUnmap", address, size)
        _call("cuMemSetAccess", address, size, byref(_Access(self._location, _ACCESS_READ_WRITE)), c_size_t(1))
        return address.value

    def close(self) -> None:
        try:
            with _on(self._gpu):
                self._undo_on_gpu.close()
        finally:
            os.close(self.descriptor)
