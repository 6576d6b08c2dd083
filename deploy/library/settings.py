"""Keywords become a config by the same path as the flags of `baton serve`."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from baton.common.errors import UserError
from baton.deploy.command.config_file import read_settings
from baton.deploy.config import Config
from baton.deploy.library.inputs import plain
from baton.deploy.merging import build_config, environment_settings
from baton.deploy.setting import Setting

log = logging.getLogger(__name__)

_QUIET = [Setting("log_level", "warning", "log_level")]  # a script's output is its own


def config_of(keywords: Mapping[str, object]) -> Config:
    """None asks for the default. Raises ValueError."""
    given = {name: _as_text(value) for name, value in keywords.items() if value is not None}
    file = given.pop("config", None)
    from_keywords = [Setting(name, text, name) for name, text in given.items()]
    try:
        from_file = read_settings(Path(file)) if file else []
        config = build_config(_QUIET, from_file, environment_settings(os.environ), from_keywords, note=log.info)
    except UserError as error:
        raise ValueError(str(error)) from None
    if "log_level" in given:
        logging.getLogger("baton").setLevel(config.log_level.upper())
    return config


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple | Mapping):
        return json.dumps(plain(value))
    if type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")  # a dtype or a device
    return str(value)
