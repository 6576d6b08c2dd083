"""For commands that work for a long time and then write a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton.common.errors import UserError


def check_writable(path: Path) -> None:
    # Unlike Path's methods, these do not raise on a name that is too long or a folder that may not be read.
    target = path if os.path.exists(path) else path.parent
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(target, os.W_OK):
        raise UserError(f"Cannot write to {path}.")


def check_plot(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() != ".png":
        raise UserError("The plot is a PNG, so its name must end in .png.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Could not write {path}: {error.strerror}.") from None
