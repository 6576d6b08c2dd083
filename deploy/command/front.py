"""The HTTP server, as the config asks for it."""

import logging
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from baton.deploy.config import Config
from baton.router.front.connection import http_config
from baton.router.front.outermost import Cors
from baton.router.front.tls import Tls
from baton.router.intake.access_log import Throttle


def read_tls(config: Config) -> Tls | None:
    return Tls.read(config.ssl_certfile, config.ssl_keyfile) if config.ssl_certfile else None


def front_config(app: ASGIApp, config: Config, tls: Tls | None, **settings: Any) -> uvicorn.Config:
    if config.allowed_origins:
        app = Cors(app, config.allowed_origins, config.allow_credentials)
    if tls:
        settings["ssl_context_factory"] = lambda *_: tls.context
    # uvicorn warns of every request that is not HTTP.
    throttle = Throttle()
    logging.getLogger("uvicorn.error").addFilter(lambda line: line.levelno != logging.WARNING or throttle.admits())
    return http_config(app, **settings)
