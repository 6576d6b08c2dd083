"""Parses a gRPC request. As with JSON, its values are counted first, since the parser holds the interpreter lock."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from baton.router.front.baton_pb2 import GenerateRequest, SamplingParams
from baton.router.intake import limits
from baton.router.intake.errors import RequestError

_VARINT, _LENGTH_DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))


def load_request(message: bytes) -> GenerateRequest:
    try:
        _check_shape(message)
        request = GenerateRequest.FromString(message)
    except DecodeError:
        raise RequestError("The request is not a GenerateRequest.") from None
    for part in (request, request.sampling, request.choice):
        if unknown := UnknownFieldSet(part):  # from a later baton.proto, and so it may change the answer
            raise RequestError(f"Field {unknown[0].field_number} of {part.DESCRIPTOR.name} is not supported.")
    return request


def _check_shape(message: bytes) -> None:
    values = 0
    token_ids = 0
    for number, payload in _fields(message):
        if number == GenerateRequest.TOKEN_IDS_FIELD_NUMBER:
            token_ids += _packed_length(payload)
        values += 1
        if number in (GenerateRequest.SAMPLING_FIELD_NUMBER, GenerateRequest.CHOICE_FIELD_NUMBER):
            for inner_number, inner in _fields(payload):
                is_packed = inner_number == SamplingParams.STOP_TOKEN_IDS_FIELD_NUMBER
                values += 1 + (_packed_length(inner) if is_packed else 0)
                _check_count(values, limits.JSON_VALUES, "values")
        _check_count(values, limits.JSON_VALUES, "values")
        _check_count(token_ids, limits.JSON_VALUES_WITH_TOKEN_IDS, "token_ids")


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise RequestError(f"The request has more than {most} {what}.")


def _packed_length(payload: bytes) -> int:
    return len(payload.translate(None, _CONTINUATION_BYTES))


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number, and its bytes unless it is a plain number."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        length = 0
        if wire_type == _LENGTH_DELIMITED:
            length, position = _varint(message, position)
        elif wire_type == _VARINT:
            _, position = _varint(message, position)
        elif wire_type in _FIXED_BYTES:
            position += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        yield number, message[position : position + length]
        position += length


def _varint(message: bytes, position: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError
