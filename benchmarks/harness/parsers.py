"""What must hold for any input to the parsers that Baton wrote itself.

Each check takes bytes and raises if the parser is wrong. `benchmarks.fuzz` drives them with atheris, and the tests
with seeded mutations of the same examples.
"""

import json
import random
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

import msgspec
import safetensors

from baton.common.checkpoints import files
from baton.common.errors import UserError
from baton.router.front import baton_pb2
from baton.router.front.body import parse
from baton.router.front.chat import ChatRequest
from baton.router.front.completions import CompletionRequest
from baton.router.front.messages import MessagesRequest
from baton.router.front.protobuf_input import load_request
from baton.router.front.responses import ResponsesRequest
from baton.router.front.sglang import GenerateRequest
from baton.router.intake import json_input, limits
from baton.router.intake.errors import RequestError
from baton.router.parsing import formats
from baton.router.parsing.channels import ChannelReader, MessageCutter
from baton.router.parsing.signature import read_signature
from baton.router.parsing.text import StopFinder, StopStrings
from baton.router.parsing.thinking import ThinkingReader
from baton.router.parsing.tool_calls import AutoReader, CallPart, ForcedReader, TextReader, Thought


def cut(sequence, rng):
    """The sequence in random pieces, some of them empty."""
    edges = [rng.randint(0, len(sequence)) for _ in range(rng.randint(0, len(sequence)))]
    return [sequence[start:end] for start, end in pairwise(sorted([0, *edges, len(sequence)]))]


@contextmanager
def _set(module, **values):
    before = {name: getattr(module, name) for name in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(before)


def _loaded(raw, most_values=limits.JSON_VALUES):
    """As text, in which 1 differs from 1.0. None if it is refused."""
    with suppress(RequestError):
        return repr(json_input.JsonReader("It", most_values=most_values).load(raw))
    return None


def _shape(value):
    """Its depth, and its numbers of commas, containers and strings. Objects are tuples of pairs."""
    if not isinstance(value, list | tuple):
        return 0, 0, 0, int(isinstance(value, str))
    is_object = isinstance(value, tuple)
    inner = [_shape(item[1] if is_object else item) for item in value]
    depths, commas, containers, strings = zip((0, 0, 0, 0), *inner, strict=True)
    return (
        1 + max(depths),
        max(len(value) - 1, 0) + sum(commas),
        1 + sum(containers),
        sum(strings) + is_object * len(value),
    )


def check_body(data):
    """A body is served or refused, the limits are exact, and reading it in slices changes nothing."""
    for kind in (CompletionRequest, ChatRequest, GenerateRequest, MessagesRequest, ResponsesRequest):
        with suppress(RequestError):
            parse(data, kind)
    whole = _loaded(data)
    with _set(json_input, _AT_ONCE=1 + len(data) % 7):
        assert _loaded(data) == whole
        if whole is None:
            return
        depth, commas, containers, strings = _shape(json.loads(data.decode("utf-8-sig"), object_pairs_hook=tuple))
        exact = {"NESTING": depth, "JSON_CONTAINERS": containers, "JSON_STRINGS": strings}
        with _set(limits, **exact):
            assert _loaded(data, most_values=commas) == whole
        assert _loaded(data, most_values=commas - 1) is None
        for name, value in exact.items():
            with _set(limits, **{name: value - 1}):
                assert _loaded(data) is None


def check_protobuf(data):
    """A gRPC message is parsed or refused, and nothing in it escapes the count."""
    with suppress(RequestError), _set(limits, JSON_VALUES=12, JSON_VALUES_WITH_TOKEN_IDS=4):
        request = load_request(data)
        sampling = request.sampling
        values = sum(map(len, (sampling.stop, sampling.stop_token_ids, sampling.logit_bias, request.choice.options)))
        assert values <= 12 and values + len(request.token_ids) <= 12 + 4


def read_calls(reader, pieces):
    """The content with any thinking in capitals, and each call's name and arguments."""
    parts = [part for piece in pieces for part in reader.feed(piece, False)] + reader.feed("", True)
    calls = [part for part in parts if isinstance(part, CallPart)]
    arguments = ["".join(part.arguments for part in calls if part.index == index) for index in range(reader.calls)]
    names = [part.name for part in calls if part.name is not None]
    texts = [part.text.upper() if isinstance(part, Thought) else part for part in parts]
    return "".join(text for text in texts if isinstance(text, str)), list(zip(names, arguments, strict=True))


_FUNCTIONS = {"f": read_signature({"properties": {"a": {"type": "integer"}}}), "g": read_signature({})}


def check_tool_calls(data):
    """The cuts between tokens change nothing, a call is a valid one, and text without a call is not touched."""
    text = data.decode(errors="replace")
    pieces = cut(text, random.Random(len(data)))
    call_format = random.Random(data).choice([each for each in formats.CALL_PARSERS.values() if each.openers])

    def reader(split=False, **options):
        answer = AutoReader(call_format, _FUNCTIONS, **options)
        return ThinkingReader(formats.THINK, answer, opened=False, split=split)

    content, calls = read_calls(reader(), [text])
    assert read_calls(reader(), pieces) == (content, calls)
    assert read_calls(reader(parallel=False), pieces) == (content, calls[:1])
    assert read_calls(reader(split=True, guarded=True), pieces) == read_calls(reader(split=True, guarded=True), [text])
    assert calls or content == text
    for name, arguments in calls:
        assert name in ("f", "g") and arguments.startswith("{")
        msgspec.json.decode(arguments, type=msgspec.Raw)
    for named in (None, "f"):
        assert read_calls(ForcedReader(named), pieces) == read_calls(ForcedReader(named), [text])


def check_channels(data):
    """The cuts between tokens change nothing, the cutter loses nothing, and a call is a valid one."""
    text = data.decode(errors="replace")
    pieces = cut(text, random.Random(len(data)))
    for constrained in (False, True):
        cutter = MessageCutter(constrained=constrained)
        spans = [span for piece in pieces for span in cutter.feed(piece, False)] + cutter.feed("", True)
        assert "".join(words for _, words in spans) == text
        cutters = (MessageCutter(constrained=constrained) for _ in range(2))
        first, second = (ChannelReader(each, TextReader(), _FUNCTIONS, parallel=True) for each in cutters)
        content, calls = read_calls(first, [text])
        assert read_calls(second, pieces) == (content, calls)
        for name, arguments in calls:
            assert name in _FUNCTIONS and isinstance(msgspec.json.decode(arguments, type=dict[str, msgspec.Raw]), dict)


def check_stop_strings(data):
    """Against the plain definition. The last line is the text, and the lines before it are the stop strings."""
    *stops, text = data.decode(errors="replace").split("\n")
    stops = [stop for stop in stops if stop]
    if not stops:
        return
    rng = random.Random(len(data))
    keep, unarmed = rng.random() < 0.5, rng.choice((0, len(text) // 2))
    finder = StopFinder(StopStrings(stops), keep)
    sent, seen = finder.feed(text[:unarmed], armed=False), text[:unarmed]
    for piece in cut(text[unarmed:], rng):
        sent, seen = sent + finder.feed(piece), seen + piece
        if finder.matched:
            break
        open_starts = (start for start in range(len(seen)) if any(stop.startswith(seen[start:]) for stop in stops))
        assert sent == seen[: next(open_starts, len(seen))]
    else:
        sent += finder.feed("", final=True)
    starts = {stop: text.find(stop, max(unarmed - len(stop) + 1, 0)) for stop in stops}
    matches = [(start + len(stop), start) for stop, start in starts.items() if start >= 0]
    end, start = min(matches, default=(len(text), len(text)))
    assert (sent, finder.matched or "") == (text[: end if keep else start], text[start:end])


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="baton-fuzz-")


def check_safetensors(data):
    """A file is read as the safetensors library reads it, or refused in one sentence. A NUL ends the header."""
    header, _, tensors = data.partition(b"\0")
    folder = Path(_scratch().name)
    for content in (data, len(header).to_bytes(8, "little") + header + tensors):
        (folder / files.WEIGHTS).write_bytes(content)
        try:
            theirs = dict(safetensors.deserialize(content))
        except safetensors.SafetensorError:
            theirs = None
        try:
            ours = files.read_tensors(folder)
        except UserError as refusal:
            assert "\n" not in str(refusal) and theirs is None
            continue
        for stored in ours.values():
            assert 0 <= stored.nbytes <= len(content) - stored.offset
        if theirs is not None:
            assert theirs == {
                name: {"shape": list(it.shape), "dtype": it.dtype, "data": content[it.offset :][: it.nbytes]}
                for name, it in ours.items()
            }


_CALL = '{"name": "f", "arguments": {"a": "}\\""}}'
_MESSAGES = [
    {"token_ids": [1, 300, 70_000, 2], "sampling": {"stop": ["a"] * 3, "stop_token_ids": [1, 300], "top_p": 0.5}},
    {"text": "é", "choice": {"options": ["a", ""] * 4}, "priority": -1},
    {"token_ids": [5] * 17, "sampling": {"logit_bias": {1: 2.0}}},
    {"sampling": {"stop_token_ids": [5] * 13}},
    {"choice": {"options": [""] * 13}},
]
PARSERS = {
    # Each check, with examples to start from.
    "body": (
        check_body,
        [
            b'{"prompt": [[1, 2], [3]], "stop": ["\\\\", "\\"[,"], "temperature": 1e-2, "seed": -12345678901234}',
            b'{"messages": [{"role": "user", "content": "\\ud83d\\ude00 \xc3\xa9"}],'
            b' "tools": [{"function": {"name": "f"}}]}',
            b'\xef\xbb\xbf{"text": "a", "sampling_params": {"n": 2.0, "logit_bias": {"1": -0.0}}, "lora_path": null}',
        ],
    ),
    "protobuf": (check_protobuf, [baton_pb2.GenerateRequest(**fields).SerializeToString() for fields in _MESSAGES]),
    "tool_calls": (
        check_tool_calls,
        [
            f"Well.\n<tool_call>\n{_CALL}\n</tool_call>\n<tool_call>[{_CALL}]</tool_call> Done.".encode(),
            f' {_CALL}; {{"type": "function", "name": "g", "parameters": {{}}}}'.encode(),
            f"[{_CALL}, {_CALL}]".encode(),
            f"<think>\n{_CALL}\n\n</think>\n\n<|python_tag|>{_CALL}; {_CALL}".encode(),
            f'[TOOL_CALLS] [{_CALL}][TOOL_CALLS]g[CALL_ID]abcdef123[ARGS]{{"a": 1}}'.encode(),
            f"<|tool_call|>[{_CALL}]<|/tool_call|> functools[{_CALL}]".encode(),
            b"<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call><function=g></function>",
            b"<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call><tool_call>g</tool_call>",
            b'<minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke></minimax:tool_call>',
            b'<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}',
            b'<|tool_call>call:f{a:[<|"|>}<|"|>,{b:null}]}<tool_call|>',
        ],
    ),
    "channels": (
        check_channels,
        [
            b"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>",
            b' to=functions.f<|channel|>commentary json<|message|>{"a": "<|end|><|start|>assistant"}<|call|>',
        ],
    ),
    "stop_strings": (check_stop_strings, [b"aab\nab\nbaaa\naaaaab", "é€\n€€a\nabé€€€a".encode(), b"abcd\nbc\nababcd"]),
    "safetensors": (
        check_safetensors,
        [
            b'{"a": {"dtype": "F16", "shape": [2, 1], "data_offsets": [0, 4]}, "__metadata__": {"format": "pt"},'
            b' "b": {"dtype": "U8", "shape": [3], "data_offsets": [4, 7]}}\0abcdefg',
            b'{"a": {"dtype": "I32", "shape": [0], "data_offsets": [0, 0]}} \0',
        ],
    ),
}
