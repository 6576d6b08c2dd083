"""A host's one copy of a model's weights, in the form that the kernels use.

The store is a file in memory that has no name, so the system frees it with the last process that holds or maps it.
`deploy/cluster/stores.py` holds it open. The first stage that needs a weight packs it and adds it. CPU stages then
compute on the store's own pages, and GPU stages copy from them.

`store_format.py` has the layout. A record's description is a pickle of whatever the kernels made, less its tensors.
Only this user's processes on this host can open the file.

The file counts towards a container's memory and needs no room in /dev/shm. Before Linux 6.1 it gets huge pages
only if transparent_hugepage/shmem_enabled says `advise`.
"""

import fcntl
import inspect
import io
import os
import pickle
import pkgutil
import struct
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from baton.common.checkpoints.store_format import ALIGNMENT, END, FIRST_RECORD, HEADER, round_up
from baton.common.errors import UserError
from baton.kernels.cpu.memory import HUGE_PAGE, make_resident, mapped_file

_APPEND_LOCK = 0  # a byte of the file; each key has another


class _Record(NamedTuple):
    description: bytes
    start: int  # of its tensors
    end: int


class _Place(NamedTuple):
    """Stands for a tensor in a description."""

    offset: int  # from the start of the record's tensors
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_cpu: bool

    def within(self, memory: Tensor) -> Tensor:
        return memory[self.offset : self.offset + self.nbytes].view(self.dtype).as_strided(self.shape, self.strides)


def load_through_store(
    path: Path,
    makers: Mapping[str, Callable[[], object]],
    device: torch.device,
    on_stored: Callable[[str], object] = lambda _: None,
) -> list[Any]:
    """What each key's maker makes. It is called only if no process has stored that key."""
    fill_store(path, makers, on_stored)
    with _opened(path) as store:
        return store.read(list(map(_digest, makers)), device)


def fill_store(
    path: Path, makers: Mapping[str, Callable[[], object]], on_stored: Callable[[str], object] = lambda _: None
) -> None:
    missing = dict(makers)
    with _opened(path) as store:
        # Passing over what others are packing, and waiting for it last, divides the work among the stages.
        for wait in (False, True):
            for key, make in list(missing.items()):
                if store.add(_digest(key), make, wait=wait):
                    del missing[key]
                    on_stored(key)


def _digest(key: str) -> bytes:
    return xxhash.xxh3_128_digest(key.encode())


@contextmanager
def _opened(path: Path) -> Iterator["_Store"]:
    try:
        with path.open("r+b", buffering=0) as file:
            yield _Store(file.fileno())
    except OSError as error:
        raise UserError(f"Cannot keep the weights in this host's shared memory: {error.strerror}.") from None


class _Store:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._records: dict[bytes, _Record] = {}
        self._end = FIRST_RECORD

    def add(self, key: bytes, make: Callable[[], object], *, wait: bool) -> bool:
        """Whether it is there now."""
        if key in self._records:
            return True
        with self._lock(1 + int.from_bytes(key[:7]), wait=wait) as locked:
            self._catch_up()
            if locked and key not in self._records:
                self._append(key, make)
            return locked or key in self._records

    def read(self, keys: list[bytes], device: torch.device) -> list[Any]:
        self._catch_up()
        whole = mapped_file(self._descriptor, 0, self._end)
        loaded = []
        for key in keys:
            description, start, end = self._records[key]
            make_resident(whole[start:end])
            loaded.append(_Rebuilder(description, whole[start:end], device).load())
        return loaded

    def _append(self, key: bytes, make: Callable[[], object]) -> None:
        describer = _Describer()
        description = describer.describe(make())
        with self._lock(_APPEND_LOCK, wait=True):
            self._catch_up()
            start = round_up(self._end + HEADER.size + len(description), ALIGNMENT)
            end = start + describer.nbytes
            os.ftruncate(self._descriptor, round_up(end, HUGE_PAGE))
            os.pwrite(self._descriptor, HEADER.pack(key, len(description), describer.nbytes) + description, self._end)
            memory = mapped_file(self._descriptor, start, end, writable=True)
            # Each tensor is let go as it is copied, or a layer's experts would all exist twice.
            while describer.tensors:
                place, tensor = describer.tensors.popleft()
                make_resident(memory[place.offset : place.offset + place.nbytes])
                place.within(memory).copy_(tensor)
            os.pwrite(self._descriptor, END.pack(end), 0)

    def _catch_up(self) -> None:
        """Learn of the records that have been added since."""
        (committed,) = END.unpack(os.pread(self._descriptor, END.size, 0).ljust(END.size, b"\0"))
        while self._end < committed:
            key, length, nbytes = HEADER.unpack(os.pread(self._descriptor, HEADER.size, self._end))
            description = os.pread(self._descriptor, length, self._end + HEADER.size)
            start = round_up(self._end + HEADER.size + length, ALIGNMENT)
            self._end = start + nbytes
            self._records[key] = _Record(description, start, self._end)

    @contextmanager
    def _lock(self, byte: int, *, wait: bool) -> Iterator[bool]:
        """Yields whether it was granted. Linux gives it to this open file, and takes it back if the process dies."""

        def request(command: int, kind: int) -> None:
            fcntl.fcntl(self._descriptor, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, byte, 1, 0))

        try:
            request(fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, fcntl.F_WRLCK)
        except BlockingIOError:
            locked = False
        else:
            locked = True
        try:
            yield locked
        finally:
            request(fcntl.F_OFD_SETLK, fcntl.F_UNLCK)


class _Describer(pickle.Pickler):
    def __init__(self) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output)
        self.tensors: deque[tuple[_Place, Tensor]] = deque()
        self.nbytes = 0

    def describe(self, weight: object) -> bytes:
        self.dump(weight)
        self.clear_memo()  # which would keep the weight alive
        return self._output.getvalue()

    def persistent_id(self, item: object) -> _Place | None:
        if not isinstance(item, Tensor):
            return None
        strides = torch.empty_like(item, device="meta").stride()  # the same order of axes, with no gaps
        place = _Place(self.nbytes, item.nbytes, item.dtype, tuple(item.shape), strides, item.is_cpu)
        self.tensors.append((place, item))
        self.nbytes += round_up(item.nbytes, ALIGNMENT)
        return place

    def reducer_override(self, item: object) -> Any:
        """A Triton function wraps a plain one, whose name it has taken."""
        if inspect.isfunction(plain := getattr(item, "fn", None)):
            return pkgutil.resolve_name, (f"{plain.__module__}:{plain.__qualname__}",)
        return NotImplemented


class _Rebuilder(pickle.Unpickler):
    def __init__(self, description: bytes, memory: Tensor, device: torch.device) -> None:
        super().__init__(io.BytesIO(description))
        self._memory = memory
        self._device = device

    def persistent_load(self, place: _Place) -> Tensor:
        tensor = place.within(self._memory)
        return tensor if place.on_cpu else tensor.to(self._device)
