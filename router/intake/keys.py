"""Who may do what: a client's key sends prompts, and the admin key also operates the server.

Several of each may be valid at once, so that a key can be changed router by router.
"""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass, field

from baton.router.intake.errors import RequestError


@dataclass(frozen=True)
class Keys:
    client: tuple[str, ...] = field(default=(), repr=False)
    admin: tuple[str, ...] = field(default=(), repr=False)

    def check_client(self, offered: Iterable[bytes]) -> None:
        if self.client and not _matches(offered, self.client + self.admin):
            raise _refusal("Send the server's API key in the header 'Authorization: Bearer KEY'.")

    def check_admin(self, offered: Iterable[bytes]) -> None:
        """A server without an admin key takes its clients for operators."""
        if not self.admin:
            self.check_client(offered)
        elif not _matches(offered, self.admin):
            raise _refusal("Send the server's admin API key in the header 'Authorization: Bearer KEY'.")

    def is_operator(self, offered: Iterable[bytes]) -> bool:
        """Whether a client that has been let in may also see the server's processes, hosts and files."""
        return not self.admin or _matches(offered, self.admin)


def offered_keys(authorization: bytes, x_api_key: bytes = b"") -> list[bytes]:
    """From the values of those two headers. Anthropic's clients send the second."""
    scheme, _, bearer = authorization.partition(b" ")
    return [bearer.strip() if scheme.lower() == b"bearer" else b"", x_api_key.strip()]


def _matches(offered: Iterable[bytes], keys: tuple[str, ...]) -> bool:
    return any(hmac.compare_digest(each, key.encode()) for each in offered for key in keys)


def _refusal(message: str) -> RequestError:
    return RequestError(message, status=401, code="invalid_api_key")
