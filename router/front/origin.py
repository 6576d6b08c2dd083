"""Keeps other websites from changing the server through an operator's browser.

A page can send a form or load an image from any address, and CORS hides only the reply.
"""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from baton.router.intake.errors import RequestError


def check_origin(headers: Mapping[bytes, bytes], *, has_key: bool) -> None:
    """Programs send none of these headers. For a GET, a browser sends no `Origin` either."""
    site = headers.get(b"sec-fetch-site", b"none")  # "none": the user typed the address
    page = headers.get(b"origin") or headers.get(b"referer")
    if site == b"none" and page is None:
        return
    host = headers.get(b"host", b"").decode("latin-1")
    try:
        is_own_page = page is None or urlsplit(page.decode("latin-1")).netloc == host
        # A site can point its own name at this server, but it has no key.
        is_own_host = has_key or _is_address(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_own_page = is_own_host = False
    if not (site in (b"none", b"same-origin") and is_own_page and is_own_host):
        message = "A page from another origin may not change this server."
        raise RequestError(message, status=403, code="foreign_origin")


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True
