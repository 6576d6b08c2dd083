"""What the operator's routes that take a body have in common."""

from typing import Any

import msgspec
from fastapi import Request

from baton.router.intake.errors import RequestError


def check_is_json(request: Request) -> None:
    """Another site's page can post a form or plain text here. JSON needs a CORS preflight, which we never allow."""
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if media_type.strip().lower() != "application/json":
        raise RequestError("The Content-Type must be application/json.", status=415)


def body_spec(kind: type) -> dict[str, Any]:
    """For /openapi.json."""
    schema = msgspec.json.schema(kind)["$defs"][kind.__name__]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
