"""Reads a YAML config file as people save it.

Values stay text until the config's own types read them, exactly as flags do. YAML's guesses would turn the revision
`1e5` into a float and the key `0123` into 83.
"""

import json
import os
import re
from pathlib import Path

import yaml
from yaml.reader import ReaderError

from baton.common.errors import UserError
from baton.deploy.foreign_flags import rule_of
from baton.deploy.merging import ALIASES, STRUCTURED
from baton.deploy.setting import Setting, plain_name

MAX_BYTES = 1 << 20
_NULLS = ("null", "Null", "NULL", "~")
_BESIDE_THE_FILE = ("chat_template", "ssl_certfile", "ssl_keyfile")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


class _Loader(yaml.SafeLoader):
    """Text pasted from a page or another file brings tabs, no-break spaces and a second BOM. No setting holds any."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)  # decodes all of it into `buffer`
        self.buffer = re.sub("[\t\u00a0]", " ", self.buffer.lstrip("\ufeff"))


def read_settings(path: Path) -> list[Setting]:
    root = _compose(path, _read_bytes(path))
    if root is None or (isinstance(root, yaml.ScalarNode) and not root.value):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} should hold lines of the form 'key: value', with a space after the colon.")
    return [_setting(path, key, value) for key, value in root.value]


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a config file.")
    return data


def _compose(path: Path, data: bytes) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(data, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line or a word of it, which may be a secret.
        mark = error.context_mark or error.problem_mark
        place = f"line {mark.line + 1}" if mark else "its end"
        problem = re.sub(r"(?<=alias) '.*", "", str(error.problem))
        raise UserError(f"{path} is not valid YAML near {place}: {problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        if isinstance(error, ReaderError) and error.encoding != "unicode":  # bytes that could not be decoded
            line = data.count(b"\n", 0, error.position) + 1
            raise UserError(f"Line {line} of {path} is not UTF-8; save the file as UTF-8.") from None
        raise UserError(f"{path} is not YAML text; save the file as UTF-8.") from None
    return root


def _setting(path: Path, key: yaml.Node, value: yaml.Node) -> Setting:
    place = f"{path}, line {key.start_mark.line + 1}"
    if not isinstance(key, yaml.ScalarNode):
        raise UserError(f"A key should be a plain name ({place}).")
    where = f"{key.value!r} ({place})"
    name = ALIASES.get(plain_name(key.value), plain_name(key.value))
    if not isinstance(value, yaml.ScalarNode):
        if name not in STRUCTURED and not rule_of(name):
            raise UserError(f"{where} should have one value, with no sections or lists.")
        return Setting(key.value, _as_json(value, where), where)
    text: str = value.value.strip()
    if value.style is None:  # not in quotes
        if text in _NULLS:
            return Setting(key.value, None, where)
        if not text:  # often a template that was not filled in, which must not switch the API key off
            raise UserError(f"{where} has no value; give one, or write null for the default.")
        if value.end_mark.line > value.start_mark.line:
            raise UserError(f"{where} runs on into the next line; check that line's indent and colon.")
        if text[0] in _CURLY_QUOTES:
            raise UserError(f"{where} is in curly quotes; use straight ones, or none.")
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):  # the point may be a thousands separator
        raise UserError(f"{where} is ambiguous; write {text[:-4]} or {text[:-4]}000.")
    if name in _BESIDE_THE_FILE:
        text = str(path.parent / os.path.expanduser(text))
    return Setting(key.value, text, where)


def _as_json(node: yaml.Node, where: str) -> str:
    try:
        return json.dumps(yaml.SafeLoader("").construct_document(node))
    except (yaml.YAMLError, TypeError, ValueError):
        raise UserError(f"{where} should hold only text, numbers, true and false; put the rest in quotes.") from None
