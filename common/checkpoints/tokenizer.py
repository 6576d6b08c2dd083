"""A checkpoint's tokenizer as transformers builds it, fetched from a process of its own."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from baton.common.checkpoints import export_tokenizer
from baton.common.errors import UserError

RANKED_FILES = (export_tokenizer.TEKKEN, export_tokenizer.TIKTOKEN)
"""Vocabularies that may overrule a tokenizer.json."""


class Exported(msgspec.Struct):
    tokenizer: str
    special_tokens: dict[str, Any]
    templates: dict[str, str]


def export(folder: Path) -> Exported:
    command = [sys.executable, "-P", export_tokenizer.__file__, str(folder)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise UserError(f"Cannot load the tokenizer in {folder}: {cause or 'the loader was killed'}")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=Exported)
