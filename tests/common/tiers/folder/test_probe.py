import errno
import os

import pytest

from baton.common.tiers.folder import probe


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/baton-kv").write_text("theirs")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("file", os.strerror(errno.ENOTDIR)),
        ("file/below", os.strerror(errno.ENOTDIR)),
        ("dangling", os.strerror(errno.ENOENT)),
        ("loop", os.strerror(errno.ELOOP)),
        ("taken", "baton-kv in it is not a folder of this user"),
        ("new/and deep", None),
        (".", None),
    ],
)
def test_a_path_that_can_never_work_gives_its_cause(paths, name, cause):
    assert probe.lasting_fault(str(paths / name), patience=120) == cause
    assert (paths / "taken/baton-kv").read_text() == "theirs"


@pytest.mark.parametrize(("number", "lasts"), [(errno.EACCES, True), (errno.EROFS, True), (errno.ENOSPC, False)])
def test_an_unwritable_folder_is_a_lasting_fault_and_a_full_disk_is_not(tmp_path, monkeypatch, capsys, number, lasts):
    def refuse(*_):
        raise OSError(number, "the cause")

    monkeypatch.setattr(os, "mkdir", refuse)
    probe._print_lasting_fault(str(tmp_path / "baton-kv"))
    assert ("the cause" in capsys.readouterr().out) == lasts


def test_a_disk_that_does_not_answer_in_time_is_given_the_benefit_of_the_doubt(paths):
    assert probe.lasting_fault(str(paths / "file"), patience=0) is None
