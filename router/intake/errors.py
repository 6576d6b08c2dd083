"""What a client is told when its request cannot be served."""

import re

from baton.router.backend import OverloadedError, UnavailableError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {408: "timeout_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_LONGEST_MESSAGE = 1000  # a message may quote the request
# It does so in quotes, or in a library's words after a colon. msgspec's words about types and fields quote nothing.
_QUOTATION = re.compile(r""" ['"].*|: (?!Expected |Object missing ).*""", re.DOTALL)

TOO_LONG = "context_length_exceeded"  # the code on which an agent shortens its conversation


class RequestError(Exception):
    """One sentence for the client, with the HTTP status and the field at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        self.message = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
        self.param = param
        self.status = status
        self.code = code
        super().__init__(self.message)

    @property
    def reason(self) -> str:
        """The message for the log, which never holds a request's text."""
        return _QUOTATION.sub(" [...]", self.message) if self.status in (400, 500) else self.message

    def body(self) -> dict[str, object]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        if self.status >= 500:
            kind = "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, object]:
        message = self.message
        if self.code == TOO_LONG:
            message = f"prompt is too long: {self._excess()}"  # Claude Code goes by these words
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _excess(self) -> str:
        return self.message


class PromptTooLongError(RequestError):
    """With the numbers from which Claude Code works out how much of its history to drop."""

    def __init__(self, message: str, param: str, *, tokens: int, limit: int) -> None:
        super().__init__(message, param, code=TOO_LONG)
        self._tokens = tokens
        self._limit = limit

    def _excess(self) -> str:
        longest = min(self._limit, self._tokens - 1)  # a prompt that just fills the context leaves no room to answer
        return f"{self._tokens} tokens > {longest} maximum"


REFUSALS = (RequestError, OverloadedError, UnavailableError)


def explain(error: Exception) -> RequestError:
    """Put any failure in the client's terms. An unexpected one tells nothing of the server's insides."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, OverloadedError):
        return RequestError(str(error) or "The queue is full; try again shortly.", status=429, code="overloaded")
    if isinstance(error, UnavailableError):
        return RequestError(str(error) or "The server is starting or shutting down.", status=503, code="unavailable")
    return RequestError("The server met an internal error; its log has the details.", status=500)
