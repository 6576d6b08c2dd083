import fcntl
import os
import shutil
import socket
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace as Fake

import pytest

from baton.common.errors import UserError
from baton.deploy.cluster.scratch import ScratchKeeper


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:  # a socket's path must be short
        folder = Path(parent, "scratch")
        (folder / "session/logs").mkdir(parents=True)
        yield folder


@pytest.fixture
def keeper(folder):
    with closing(ScratchKeeper(folder)) as keeper:
        yield keeper


def test_deleted_sockets_files_links_and_folders_work_again_but_old_logs_stay_gone(folder):
    with socket.socket(socket.AF_UNIX) as server, ExitStack() as stack:
        server.bind(str(folder / "session/raylet"))
        server.listen()
        (folder / "latest").symlink_to("session")
        (folder / "session/logs/old.log").touch()
        keeper = stack.enter_context(closing(ScratchKeeper(folder)))
        shared = stack.enter_context((folder / "cores").open("wb", buffering=0))
        for content in (b"a", b"b"):
            shutil.rmtree(folder)
            keeper.repair()
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(str(folder / "latest/raylet"))
            shared.write(content)
        assert (folder / "cores").read_bytes() == b"ab"
    assert list((folder / "session/logs").iterdir()) == []
    assert folder.stat().st_mode & 0o777 == 0o700


def test_the_folder_is_locked_against_cleaners(folder, keeper):
    descriptor = os.open(folder, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(descriptor)


def test_a_full_disk_is_named(folder, keeper, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Fake(free=4096))
    with pytest.raises(UserError, match=f"{folder} is full; free some space"):
        keeper.repair()


def test_a_folder_that_cannot_be_made_again_is_named(folder, keeper):
    shutil.rmtree(folder)
    folder.touch()
    with pytest.raises(UserError, match=f"Cannot write to the scratch folder {folder}"):
        keeper.repair()


def test_a_folder_that_another_user_has_made_in_its_place_is_not_used(keeper, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: -1)
    with pytest.raises(UserError, match="Another user"):
        keeper.repair()
