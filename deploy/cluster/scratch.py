"""Keeps a plain cluster's scratch folder usable. A new stage needs Ray's sockets there, and room for its log."""

import fcntl
import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from baton.common.checkpoints.files import held_open
from baton.common.errors import UserError

CORES_FILE = "cores"  # which the stages that take turns on a host's cores all map
LEAST_FREE_BYTES = 1 << 20


class ScratchKeeper:
    """Holds the files of a Ray that has started. If a cleaner deletes one, a link to the open file takes its place.

    That works for sockets too, which their servers would otherwise have to bind again.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held = ExitStack()
        self._folders = [folder]  # parents first
        self._links: dict[Path, Path] = {}  # for each file, what a link in its place would point to
        descriptor = os.open(folder, os.O_RDONLY)
        self._held.callback(os.close, descriptor)
        with suppress(OSError):  # systemd-tmpfiles passes over a locked folder, but not every file system has locks
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        (folder / CORES_FILE).touch(0o600)
        for path in sorted(folder.rglob("*")):
            if path.is_symlink():
                self._links[path] = path.readlink()
            elif path.is_dir():
                self._folders.append(path)
            elif "logs" not in path.relative_to(folder).parts:  # nothing needs an old log
                with suppress(FileNotFoundError):
                    self._links[path] = self._held.enter_context(held_open(path))

    def close(self) -> None:
        self._held.close()

    def repair(self) -> None:
        """Put back what has been deleted. Raises UserError if no stage could start even so."""
        try:
            for folder in self._folders:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if folder.lstat().st_uid != os.getuid():
                    raise UserError(f"Another user has taken the scratch folder {folder}; start Baton again.")
            for path, target in self._links.items():
                if not os.path.lexists(path):
                    path.symlink_to(target)
            free = shutil.disk_usage(self._folder).free
        except OSError as error:
            raise UserError(
                f"Cannot write to the scratch folder {self._folder} ({error.strerror}); "
                "mend that, or start Baton again with another TMPDIR."
            ) from None
        if free < LEAST_FREE_BYTES:
            raise UserError(f"The disk that holds {self._folder} is full; free some space on it.")
