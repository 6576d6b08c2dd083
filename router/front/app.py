"""The HTTP front: its routes, its errors and its OpenAPI description."""

import re
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from baton import __version__
from baton.router.backend import UnavailableError
from baton.router.front import chat, completions, messages, responses, sglang, tokenizing
from baton.router.front.guard import Guard, keys_in
from baton.router.front.outermost import CallLog
from baton.router.front.reply import Reply, error_response, json_response
from baton.router.generate.service import Service
from baton.router.intake.errors import REFUSALS, RequestError

# Bodies are read with msgspec, which stops at the first fault, so FastAPI must be told their shapes.
_BODIES = (
    completions.CompletionRequest,
    chat.ChatRequest,
    messages.MessagesRequest,
    responses.ResponsesRequest,
    sglang.GenerateRequest,
    tokenizing.TokenizeRequest,
    tokenizing.DetokenizeRequest,
)
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_REFERENCE = "#/components/schemas/{name}"
_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        spec = super().openapi()  # the same object, until a route is added
        known = spec.setdefault("components", {}).setdefault("schemas", {})
        if _BODIES[0].__name__ not in known:
            _, schemas = msgspec.json.schema_components(_BODIES, ref_template=_REFERENCE)
            known.update(schemas)
        return spec


def create_app(service: Service) -> FastAPI:
    app = _App(
        title="Baton",
        version=__version__,
        docs_url=None,  # both pages load scripts from other hosts
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(Guard, service=service)
    app.add_middleware(CallLog, refusals=service.refusals)
    app.state.refusals = service.refusals
    for kind in (*REFUSALS, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_failure)
    _add_generation(app, service)
    _add_agents(app, service)
    _add_information(app, service)
    return app


async def _answer_failure(request: Request, error: Exception) -> Response:
    """Every failure, in a route added later too, has the shape of its API's errors."""
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = str(error.detail)
        if message in ("Not Found", "Method Not Allowed"):  # the router's own words, which name nothing
            message = f"There is no route {request.method} {path}; /openapi.json lists the routes."
        response = error_response(RequestError(message, status=error.status_code), path)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"][1:] or fault["loc"]))
        error = RequestError(f"Invalid {field}: {fault['msg']}.", field)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The request body ended early.")
    return error_response(error, path)


def _body_spec(kind: type) -> dict[str, Any]:
    schema = {"$ref": _REFERENCE.format(name=kind.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _add_generation(app: FastAPI, service: Service) -> None:
    @app.post("/v1/completions", openapi_extra=_body_spec(completions.CompletionRequest), responses=_STREAMS)
    async def create_completion() -> Response:
        return Reply(service, completions.prepare)

    @app.post("/v1/chat/completions", openapi_extra=_body_spec(chat.ChatRequest), responses=_STREAMS)
    async def create_chat_completion() -> Response:
        return Reply(service, chat.prepare)

    @app.post("/generate", openapi_extra=_body_spec(sglang.GenerateRequest), responses=_STREAMS)
    async def generate() -> Response:
        return Reply(service, sglang.prepare)

    @app.post("/tokenize", openapi_extra=_body_spec(tokenizing.TokenizeRequest))
    async def tokenize() -> Response:
        return Reply(service, tokenizing.tokenize)

    @app.post("/detokenize", openapi_extra=_body_spec(tokenizing.DetokenizeRequest))
    async def detokenize() -> Response:
        return Reply(service, tokenizing.detokenize)

    @app.get("/flush_cache")
    @app.post("/flush_cache")
    @app.post("/reset_prefix_cache")
    async def flush_cache() -> Response:
        await service.backend.flush_cache()
        return json_response({"success": True})


def _add_agents(app: FastAPI, service: Service) -> None:
    @app.post("/v1/messages", openapi_extra=_body_spec(messages.MessagesRequest), responses=_STREAMS)
    async def create_message() -> Response:
        return Reply(service, messages.prepare)

    @app.post("/v1/messages/count_tokens", openapi_extra=_body_spec(messages.MessagesRequest))
    async def count_message_tokens() -> Response:
        return Reply(service, messages.count_tokens)

    @app.post("/v1/responses", openapi_extra=_body_spec(responses.ResponsesRequest), responses=_STREAMS)
    async def create_response() -> Response:
        return Reply(service, responses.prepare)

    @app.post("/v1/responses/input_tokens", openapi_extra=_body_spec(responses.ResponsesRequest))
    async def count_response_tokens() -> Response:
        return Reply(service, responses.count_tokens)

    @app.api_route("/v1/responses/{stored:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def stored_response() -> Response:
        raise RequestError(responses.NOTHING_STORED, code="unsupported_parameter")


def _add_information(app: FastAPI, service: Service) -> None:
    backend = service.backend

    def is_operator(request: Request) -> bool:
        return service.keys.is_operator(keys_in(request.scope))

    def shown(model: str, request: Request) -> str:
        """A hub id is public, but a folder is the operator's business."""
        return model if _HUB_ID.fullmatch(model) or is_operator(request) else service.served_name

    def names(request: Request) -> dict[str, str]:
        return {
            "model_path": shown(backend.model or service.model, request),
            "tokenizer_path": shown(service.model, request),
            "served_model_name": service.served_name,
        }

    def model_card(name: str, request: Request) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": service.started,
            "owned_by": "baton",
            "root": shown(service.model, request),
            "max_model_len": service.served_length,
        }

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        if problem := backend.problem:
            # This route needs no key, and the cause may name the server's files.
            has_key = service.keys.client or service.keys.admin
            raise UnavailableError("No pipeline can be started; see `baton status`." if has_key else problem)
        return json_response({"status": "alive"})

    @app.get("/ready")
    @app.head("/ready", include_in_schema=False)
    @app.get("/ping")
    @app.post("/ping")
    async def ready() -> Response:
        if not backend.ready:
            backend.note_turned_away()
            raise UnavailableError("The server cannot serve requests now.")
        return json_response({"status": "ready"})

    @app.get("/health_generate")
    async def health_generate() -> Response:
        if backend.holds_calls:  # a probe that waited out a training step would have the server killed
            return await ready()
        return Reply(service, sglang.prepare_probe)

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": app.version})

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        cards = [model_card(name, request) for name in service.served_names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str, request: Request) -> Response:
        service.check_model(model)
        name = model if model in service.served_names else service.served_name
        return json_response(model_card(name, request))

    @app.get("/model_info")
    @app.get("/get_model_info")
    async def model_info(request: Request) -> Response:
        return json_response({**names(request), "is_generation": True, "max_model_len": service.served_length})

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info(request: Request) -> Response:
        sizes = {"context_length": service.served_length, "max_total_num_tokens": backend.pool_tokens}
        state = await backend.state() if is_operator(request) else {}  # SGLang's benchmark reads entry 0
        return json_response({**names(request), **sizes, "version": app.version, "internal_states": [state]})
