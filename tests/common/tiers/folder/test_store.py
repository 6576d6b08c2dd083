"""The folder on real files. Most tests call `Files` as a child does, and the last ones go through the processes."""

import errno
import hashlib
import os
import random
import resource
import shutil
import signal
import stat
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from baton.common.messages import Batch
from baton.common.tiers.folder import entry, space
from baton.common.tiers.folder.files import CLOCK_SKEW_SECONDS, Files, Folder, View
from baton.common.tiers.folder.names import Part
from baton.common.tiers.folder.store import FolderStore

VIEW = View("0" * 32)
ALL = (0, 6)
ROWS, SNAPSHOT = 0, 1
FILE_BYTES = 8192  # of a block of rows


def keys(count, first=0):
    return [hashlib.sha256(b"%d" % index).digest() for index in range(first, first + count)]


def shard(path, layers=ALL, size=None, heads=(0, 4)):
    """Of a hybrid whose layers 1 and 4 keep snapshots."""
    own = range(*layers)
    rows = [(f"kv {layer}", layer, 1024) for layer in own if layer % 3 != 1]
    rows += [(f"experts {layer}", layer, 16) for layer in own]  # so a row is not in the order of the layers
    snapshot = [(f"state {layer}", layer, 3000) for layer in own if layer % 3 == 1]
    return Folder(str(path), size, Part(layers, heads), [rows, snapshot])


def content(folder, blocks, group=ROWS):
    sections = folder.sections[group]
    return b"".join(hashlib.shake_128(key + name.encode()).digest(n) for key in blocks for name, _, n in sections)


def write(folder, blocks, group=ROWS, view=VIEW, at=0.0):
    Files(folder).write(view, at, group, blocks, memoryview(content(folder, blocks, group)))


def read(folder, blocks, group=ROWS, view=VIEW, files=None):
    """How many it gets. Whatever it gets must be right."""
    rows = bytearray(len(blocks) * folder.row_bytes(group))
    count = (files or Files(folder)).read(view, group, blocks, memoryview(rows))
    assert rows.startswith(content(folder, blocks[:count], group))
    return count


def find(folder, blocks, view=VIEW, files=None):
    return (files or Files(folder)).find(view, [(ROWS, key) for key in blocks], memoryview(bytearray(FILE_BYTES)))


def file_of(path, key):
    (file,) = path.rglob(f"{key.hex()}*")
    return file


def used(path):
    return sum(space.on_disk(file.stat().st_size) for file in [*path.rglob("*.kv"), *path.rglob("*.tmp")])


# Layouts and keys


@pytest.mark.parametrize("written", [(0, 6), (0, 3, 6), (0, 1, 2, 5, 6)])
@pytest.mark.parametrize("wanted", [(0, 6), (0, 2, 4, 6), (0, 1, 2, 3, 4, 5, 6)])
def test_any_pp_layout_reads_what_another_wrote(tmp_path, written, wanted):
    def each(edges):
        shards = [shard(tmp_path, layers) for layers in pairwise(edges)]
        return [(folder, group) for folder in shards for group in (ROWS, SNAPSHOT) if folder.sections[group]]

    for folder, group in each(written):
        write(folder, keys(3), group)
    assert {read(folder, keys(4), group) for folder, group in each(wanted)} == {3}


def test_a_block_is_found_only_with_all_its_layers_and_heads_under_its_key(tmp_path):
    write(shard(tmp_path, (0, 3)), keys(2))
    write(shard(tmp_path, (3, 6)), keys(1))
    assert find(shard(tmp_path), keys(3)) == [True, False, False]
    assert find(shard(tmp_path, heads=(4, 8)), keys(1)) == [False]
    assert find(shard(tmp_path), keys(1), View("1" * 32)) == [False]
    assert read(shard(tmp_path), keys(1), SNAPSHOT) == 0


def test_only_the_owner_can_read_anything(tmp_path):
    before = os.umask(0)
    try:
        write(shard(tmp_path / "new/cache"), keys(2))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")} == {0o700, 0o600}


def test_another_users_folder_is_neither_read_nor_written(tmp_path, monkeypatch):
    write(shard(tmp_path), keys(1))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    for use in (read, write):
        with pytest.raises(PermissionError, match="not a folder of this user"):
            use(shard(tmp_path), keys(1))


def test_a_flush_hides_what_is_older_from_this_server_alone(tmp_path):
    folder, flushed = shard(tmp_path), View(VIEW.cache_key, flush=1000.0)
    old, from_a_fast_clock, own, much_later = blocks = keys(4)
    write(folder, [old], view=View(VIEW.cache_key, flush=500.0), at=999.0)
    write(folder, [from_a_fast_clock], at=1010.0)
    write(folder, [own], view=flushed, at=990.0)  # on a host whose clock is slow
    write(folder, [much_later], at=1001.0 + CLOCK_SKEW_SECONDS)
    assert find(folder, blocks, flushed) == [False, False, True, True]
    assert read(folder, [old], view=flushed) == 0
    assert read(folder, blocks) == 4
    write(folder, [old], view=flushed, at=1001.0)
    assert read(folder, [old], view=flushed) == read(folder, [old]) == 1


# Damage


def test_no_flipped_bit_and_no_wrong_length_passes(tmp_path):
    folder, rng = shard(tmp_path), random.Random(0)
    write(folder, keys(1))
    file = file_of(tmp_path, keys(1)[0])
    good = file.read_bytes()
    header = len(good) - folder.row_bytes(ROWS)
    places = [*range(header), *rng.sample(range(header, len(good)), 30), len(good) - 1]
    flipped = [good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :] for at in places]
    cut = [good[:length] for length in (0, 5, 24, header - 1, header, len(good) - 1)]
    with file.open("r+b", buffering=0) as opened:
        for bad in [*flipped, *cut, good + b"\0", bytes(len(good)), good]:
            os.pwrite(opened.fileno(), bad, 0)
            opened.truncate(len(bad))
            assert read(folder, keys(1)) == (bad == good)


@pytest.mark.parametrize("intruder", ["another block", "other weights", "another version", "pipe", "link"])
def test_a_foreign_file_under_an_entrys_name_is_passed_over_and_replaced(tmp_path, monkeypatch, intruder):
    folder, blocks = shard(tmp_path / "cache"), keys(3)
    write(folder, blocks)
    file = file_of(tmp_path, blocks[1])
    moved = file.rename(tmp_path / "moved")
    if intruder == "another block":
        shutil.copy(file_of(tmp_path, blocks[0]), file)
    elif intruder == "other weights":
        write(shard(tmp_path / "other"), blocks, view=View("1" * 32))
        shutil.copy(file_of(tmp_path / "other", blocks[1]), file)
    elif intruder == "another version":
        with monkeypatch.context() as patch:
            patch.setattr(entry, "VERSION", entry.VERSION + 1)
            write(folder, blocks[1:2])
    elif intruder == "pipe":
        os.mkfifo(file)
    else:
        file.symlink_to(moved)
    assert (read(folder, blocks), find(folder, blocks)) == (1, [True, False, True])
    write(folder, blocks[1:2])
    assert read(folder, blocks) == 3


def test_after_one_bad_read_all_damaged_blocks_count_as_missing(tmp_path):
    folder = shard(tmp_path)
    write(folder, keys(4))
    for key in keys(3, first=1):
        file = file_of(tmp_path, key)
        file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    files = Files(folder)
    assert read(folder, keys(4), files=files) == 1
    assert find(folder, keys(4), files=files) == [True, False, False, False]


# Room


def test_eviction_takes_the_least_recently_used_and_a_prompts_tail_first(tmp_path):
    folder = shard(tmp_path, size=10 * FILE_BYTES)
    first, second, third = keys(4), keys(4, first=4), keys(4, first=8)
    write(folder, first[::-1])  # as a scheduler orders them
    write(folder, second[::-1])
    find(folder, first[::-1])
    write(folder, third)
    assert [read(folder, each) for each in (first, second, third)] == [4, 2, 4]


def test_eviction_touches_no_file_that_baton_did_not_write(tmp_path):
    cache, outside = tmp_path / "cache", tmp_path / "outside"
    write(shard(cache), keys(1))
    write(shard(outside), keys(1))
    ours = file_of(cache, keys(1)[0])
    lookalikes = [ours.name.replace(keys(1)[0].hex(), "f" * 64), f"{ours.name}.bak", "a.tmp", os.fsdecode(b"\xff.kv")]
    theirs = [folder / name for folder in (cache, *ours.parents[:3]) for name in lookalikes]
    theirs += [folder / ours.name for folder in (cache, *ours.parents[1:3])]
    for path in theirs:
        shutil.copy(ours, path)
        os.utime(path, (0, 0))
    (ours.parents[2] / "link").symlink_to(outside / "baton-kv")
    (ours.parents[2] / "empty").mkdir()
    theirs += [file_of(outside, keys(1)[0]), ours.parents[2] / "link", ours.parents[2] / "empty"]
    for key in keys(12, first=1):
        write(shard(cache, size=4 * FILE_BYTES), [key])
    assert not ours.exists()
    assert all(path.exists() for path in theirs)


def test_one_size_holds_for_all_writers_and_all_keys(tmp_path):
    folder = shard(tmp_path, size=20 * FILE_BYTES)

    def serve(number):
        for key in keys(60):
            write(folder, [key], view=View(str(number % 2)))

    with ThreadPoolExecutor(4) as servers:
        list(servers.map(serve, range(4)))
    assert 10 * FILE_BYTES <= used(tmp_path) <= folder.size
    assert sum(read(folder, [key], view=View(name)) for key in keys(60) for name in "01") * FILE_BYTES == used(tmp_path)


def test_files_that_another_writers_sweep_did_not_see_still_count(tmp_path):
    folder, other = shard(tmp_path, size=10 * FILE_BYTES), shard(tmp_path, size=10 * FILE_BYTES)
    Files(folder).prepare()
    sweeps = iter([True])

    def after_a_file():
        if next(sweeps, False):
            (tmp_path / "baton-kv/usage").write_bytes(b"damaged")
            write(other, keys(1, first=100))

    Files(folder, after_a_file).write(VIEW, 0.0, ROWS, keys(8), memoryview(content(folder, keys(8))))
    write(other, keys(5, first=8))
    assert used(tmp_path) <= folder.size


def test_a_smaller_size_takes_effect_at_the_start(tmp_path):
    write(shard(tmp_path), keys(20)[::-1])
    Files(shard(tmp_path, size=10 * FILE_BYTES)).prepare()
    assert read(shard(tmp_path), keys(20)) == 9


def test_a_block_that_can_never_fit_evicts_nothing(tmp_path):
    folder = shard(tmp_path, size=2 * FILE_BYTES)
    write(folder, keys(2))
    with pytest.raises(OSError, match="no room"):
        write(folder, keys(3, first=2))
    assert read(folder, keys(2)) == 2


@pytest.mark.parametrize(("size", "most"), [(None, 10), (1 << 40, 18)])
def test_the_folder_never_fills_its_disk(tmp_path, monkeypatch, size, most):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=20 * FILE_BYTES - used(tmp_path), f_frsize=1))
    seen = set()
    for key in keys(25):
        write(shard(tmp_path, size=size), [key])
        seen.add(used(tmp_path))
    assert max(seen) == most * FILE_BYTES


def test_what_a_killed_writer_left_is_never_read_and_is_evicted(tmp_path, monkeypatch):
    folder = shard(tmp_path, size=4 * FILE_BYTES)

    def killed(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "rename", killed)
        write(folder, keys(1))
    (left,) = tmp_path.rglob("*.tmp")
    assert read(folder, keys(1)) == 0
    write(folder, keys(4, first=1))
    assert not left.exists()


def test_it_may_be_deleted_at_any_time(tmp_path):
    folder = shard(tmp_path / "cache")
    files = Files(folder)
    for _ in range(2):
        assert find(folder, keys(1), files=files) == [False]
        files.write(VIEW, 0.0, ROWS, keys(1), memoryview(content(folder, keys(1))))
        assert read(folder, keys(1), files=files) == 1
        shutil.rmtree(tmp_path / "cache")


# Through the processes


class Served:
    def __init__(self, path, **settings):
        self.folder = shard(path, size=16 * 40 * FILE_BYTES)  # so that a buffer holds 78 blocks
        self.store = FolderStore(self.folder, lambda: VIEW.cache_key, **settings)
        self.close = self.store.close

    def write(self, blocks):
        rows = np.frombuffer(content(self.folder, blocks), np.uint8).reshape(len(blocks), -1)
        written = Future()
        self.store.write(Batch(ROWS, blocks), lambda: rows, written.set_result)
        return written

    def read(self, blocks):
        answer = Future()
        self.store.read(Batch(ROWS, blocks), answer.set_result)
        if (rows := answer.result(60)) is None:
            return 0
        assert rows.tobytes() == content(self.folder, blocks[: len(rows)])
        return len(rows)

    def child(self, lane):
        return psutil.Process(getattr(self.store, lane)._child.process.pid)


@pytest.fixture
def served(tmp_path):
    with closing(Served(tmp_path)) as served:
        assert served.write(keys(1)).result(60) and served.read(keys(1))
        yield served


def test_batches_cross_in_slices_and_a_flush_counts_from_its_call(served):
    served.child("_writes").suspend()
    before = served.write(keys(200))
    served.store.flush(time.time())
    after = served.write(keys(130))
    assert served.read(keys(1)) == 0, "reads do not wait for writes"
    served.child("_writes").resume()
    assert before.result(60) and after.result(60)
    assert served.read(keys(250)) == 130
    assert read(served.folder, keys(250)) == 200


def test_a_kill_in_the_middle_of_a_write_loses_nothing(served, tmp_path):
    writer = served.child("_writes")
    written = served.write(keys(500))
    while len(list(tmp_path.rglob("*.kv"))) < 2:
        time.sleep(0.001)
    writer.kill()
    served.child("_reads").kill()
    assert written.result(60)
    assert served.read(keys(500)) == 500


def test_a_disk_that_fills_in_the_middle_of_a_file_fails_the_write_and_says_why(served, tmp_path, caplog):
    writer = served.child("_writes")
    limits = writer.rlimit(resource.RLIMIT_FSIZE)
    writer.rlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    assert not served.write(keys(3)).result(60)
    assert os.strerror(errno.EFBIG) in caplog.text
    assert (served.read(keys(3)), list(tmp_path.rglob("*.tmp"))) == (1, [])
    writer.rlimit(resource.RLIMIT_FSIZE, limits)
    assert served.write(keys(3)).result(60)


@pytest.mark.slow
def test_a_hung_process_is_killed_and_the_folder_comes_back(tmp_path, caplog):
    with closing(Served(tmp_path, hung_seconds=3)) as served:
        assert served.write(keys(2)).result(60) and served.read(keys(2)) == 2
        hung = served.child("_reads")
        hung.send_signal(signal.SIGSTOP)
        assert served.read(keys(2)) == 0
        assert "has not answered for 3 s" in caplog.text
        assert served.read(keys(2)) == 0, "it rests"
        time.sleep(3)
        assert served.read(keys(2)) == 2
        assert not hung.is_running()
