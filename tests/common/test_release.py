import shutil

import pytest

from baton.common.release import PACKAGE, source_digest


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    built = shutil.ignore_patterns("__pycache__", "*.so")
    return shutil.copytree(PACKAGE, tmp_path_factory.mktemp("release") / "baton", ignore=built)


def test_neither_the_place_nor_what_is_built_nor_an_operators_file_counts(copy):
    (copy / "deploy/ray/baton.yaml").write_text("model: another\n")
    (copy / "common/.#errors.py").symlink_to("an editor's lock")
    assert source_digest(copy) == source_digest(PACKAGE)


@pytest.mark.parametrize("name", ["common/messages/parts.py", "kernels/select.py", "kernels/cpu/src/matmul.h"])
def test_a_change_to_any_source_makes_another_release(copy, name):
    content = (copy / name).read_bytes()
    (copy / name).write_bytes(content + b"\n")
    changed = source_digest(copy)
    (copy / name).write_bytes(content)
    assert changed != source_digest(copy)
