"""Finds out whether a path can ever be the folder. A child process asks the disk, since that may hang."""

import errno
import os
import subprocess
import sys

from baton.common.tiers.folder.names import ROOT
from baton.common.tiers.folder.space import check_private, make_private_folders

_PATIENCE_SECONDS = 10.0
_LASTING = {errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOENT, errno.ENOTDIR, errno.EPERM, errno.EROFS}


def lasting_fault(path: str, patience: float = _PATIENCE_SECONDS) -> str | None:
    """The cause, if only a person can mend it. A disk that is full or silent may recover."""
    command = [sys.executable, "-P", "-m", __name__, path]
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    try:
        cause, _ = child.communicate(timeout=patience)
    except subprocess.TimeoutExpired:
        child.kill()  # with no wait: inside a hung disk's driver, it ends only once that lets go
        return None
    return cause.strip() or None


def _print_lasting_fault(root: str) -> None:
    """It writes no file, since a folder that has become read-only still serves what it has."""
    try:
        make_private_folders(root)
        check_private(root)
    except OSError as error:
        if error.errno in _LASTING:
            print(error.strerror)


if __name__ == "__main__":
    _print_lasting_fault(os.path.join(sys.argv[1], ROOT))
