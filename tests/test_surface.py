"""What users may rely on. surface.json lists every public name that has been released, and none may go.

A release adds its new names to that file. Nothing is ever taken out of it.
"""

import inspect
import json
from pathlib import Path

import msgspec
import pytest
import typer
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import baton
from baton.common.options import Options
from baton.deploy import config, merging
from baton.deploy.bench.results import Result
from baton.deploy.command.cli import app
from baton.router.cluster import Cluster
from baton.router.front import baton_pb2
from baton.router.ops.routes import add_routes
from tests.router.front.fake import make_service, serving
from tests.router.ops.stories import Story

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests" / "surface.json").read_text())

MESSAGES = [{"role": "user", "content": "Hi"}]
COMPLETION = {"prompt": "Hi there", "echo": True, "logprobs": 1, "return_token_ids": True}
CHAT = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1, "return_token_ids": True}
CALL = {"messages": MESSAGES, "tools": [{"function": {"name": "f"}}]}
GENERATE = {"text": ["Hi there"], "return_logprob": True, "top_logprobs_num": 1, "logprob_start_len": 0}
POSTS = [
    ("/v1/completions", COMPLETION),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CALL),
    ("/generate", GENERATE),
]
GETS = ["/health", "/ready", "/v1/models", "/v1/models/tiny", "/model_info", "/flush_cache", "/admin/state"]
GETS += ["/admin/requests", "/admin/requests/cmpl-a", "/no-such-route"]
KEYED_BY_DATA = ("logprobs.top_logprobs", "counters", "kv_bytes_sent", "internal_states")


@pytest.fixture(scope="module")
def front(tiny_model):
    """Every route, on a cluster that has served one request."""
    with serving(make_service(tiny_model)) as front:
        cluster = Cluster(Options(), max_queued=8)
        add_routes(front.app, cluster, "tiny")
        story = Story(cluster)
        story.arrive(0)
        story.read_prompt()
        story.token(6, "stop")
        yield front


def commands():
    return typer.main.get_command(app).commands


def flags(front):
    for name, command in [("baton", typer.main.get_command(app)), *commands().items()]:
        yield name
        for parameter in command.params:
            spellings = (*parameter.opts, *parameter.secondary_opts)
            yield from (f"{name} {spelling}" for spelling in spellings if spelling.startswith("-"))


def config_keys(front):
    return [*config.Config.model_fields, *merging.ALIASES, *merging.OPPOSITES, *merging.BOTH_ROLES]


def environment(front):
    yield from (f"serve {variable}" for variable in merging.ENVIRONMENT.values())
    for name, command in commands().items():
        yield from (f"{name} {parameter.envvar}" for parameter in command.params if parameter.envvar)


def routes(front):
    """With and without a converter such as `:path`, which a route may gain."""
    return [
        f"{method} {path}"
        for route in front.app.routes
        for path in (route.path, route.path_format)
        for method in route.methods
    ]


def schema_fields(schema, named, path):
    if "$ref" in schema:
        named = dict(named)
        schema = named.pop(schema["$ref"].rpartition("/")[2], {})  # a schema may hold itself
    for part in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
        yield from schema_fields(part, named, path)
    for name, part in schema.get("properties", {}).items():
        yield f"{path}{name}"
        yield from schema_fields(part, named, f"{path}{name}.")


def request_fields(front):
    spec = front.http.get("/openapi.json").json()
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            yield from (f"{path} {parameter['name']}" for parameter in operation.get("parameters", ()))
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                yield from schema_fields(schema, spec["components"]["schemas"], f"{path} ")


def json_fields(value, path):
    if isinstance(value, list):
        for item in value:
            yield from json_fields(item, path)
    elif isinstance(value, dict) and not path.removesuffix(".").endswith(KEYED_BY_DATA):
        for name, item in value.items():
            yield f"{path}{name}"
            yield from json_fields(item, f"{path}{name}.")


def reply_fields(front):
    front.say('<tool_call>{"name": "f", "arguments": {}}')
    for path, body in POSTS:
        yield from json_fields(front.post(path, **body), f"{path} ")
        events = front.stream(path, **body, stream_options={"include_usage": True})
        yield from json_fields(events, f"{path} (stream) ")
    yield from json_fields(front.post("/tokenize", prompt="Hi"), "/tokenize ")
    yield from json_fields(front.post("/detokenize", tokens=[5]), "/detokenize ")
    for path in [*GETS, "/server_info"]:
        yield from json_fields(front.http.get(path).json(), f"{path} ")


def bench_fields(front):
    schema = msgspec.json.schema(Result)
    return schema_fields(schema, schema["$defs"], "results.")


def grpc(front):
    proto = FileDescriptorProto.FromString(baton_pb2.DESCRIPTOR.serialized_pb)
    for service in proto.service:
        for method in service.method:
            reply = "stream " * method.server_streaming + method.output_type
            yield f"/{proto.package}.{service.name}/{method.name} {method.input_type} -> {reply}"
    for message in proto.message_type:
        for field in message.field:
            kind = field.type_name or field.Type.Name(field.type)
            yield f"{message.name}.{field.name} = {field.number} {field.Label.Name(field.label)} {kind}"


def metrics(front):
    for family in text_string_to_metric_families(front.http.get("/metrics").text):
        for sample in family.samples:
            yield f"{sample.name} {family.type}"
            yield from (f"{sample.name} {{{label}}}" for label in sample.labels)


def python(front):
    for name in baton.__all__:
        kind = getattr(baton, name)
        yield name
        yield from (f"{name}.{field}" for field in getattr(kind, "__annotations__", ()))
        for method, function in inspect.getmembers(kind, inspect.isfunction):
            if not method.startswith("_"):
                yield f"{name}.{method}"
                yield from (f"{name}.{method} {each}" for each in list(inspect.signature(function).parameters)[1:])


KINDS = [flags, config_keys, environment, routes, request_fields, reply_fields, bench_fields, grpc, metrics, python]


@pytest.mark.parametrize("present", KINDS)
def test_every_released_name_is_still_there(front, present):
    assert sorted(set(RELEASED[present.__name__]) - set(present(front))) == []


def test_every_file_that_the_manual_told_users_to_use_is_still_there():
    assert [path for path in RELEASED["paths"] if not (ROOT / path).exists()] == []
