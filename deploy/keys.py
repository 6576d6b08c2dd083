"""How a flag, a variable or a config file gives one API key, or several."""

import json
import re
from contextlib import suppress

from baton.common.errors import UserError


def listed_keys(text: str) -> list[object]:
    """Several are a JSON list, since a key may hold a comma and a phrase must not fall apart into words."""
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(text), list):
            return listed
    if re.match(r"""\[\s*["']""", text):
        raise ValueError('should be one key, or a JSON list such as ["new", "old"]')
    return [text]


def first_key(text: str | None) -> str | None:
    """The one that a command sends, where it shares the server's environment."""
    if not text:
        return text
    try:
        return str(listed_keys(text)[0])
    except (ValueError, IndexError):
        raise UserError('An API key should be one key, or a JSON list such as ["new", "old"].') from None
