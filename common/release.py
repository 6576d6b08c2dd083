"""Which code a process runs. All of a cluster's processes must run the same, since their messages have no versions."""

import os
from functools import cache
from pathlib import Path

import xxhash

import baton

PACKAGE = Path(baton.__file__).parent
_SOURCES = (".py", ".cpp", ".h", ".proto", ".html", ".css", ".js", ".jinja")


@cache
def release() -> str:
    """Such as 0.3.0+4f2a9c01b7de. Call it soon after the imports, since the files may be changed later."""
    return f"{baton.__version__}+{source_digest(PACKAGE)}"


def source_digest(package: Path) -> str:
    """It leaves out what is built, so a wheel and an editable install of one commit agree, whatever the compiler."""
    sources = [
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith(_SOURCES) and not name.startswith(".")
    ]
    digest = xxhash.xxh3_64()
    for path in sorted(sources):
        content = path.read_bytes()
        digest.update(f"{path.relative_to(package)} {len(content)}\n".encode())
        digest.update(content)
    return digest.hexdigest()[:12]
