"""The results of a batch, which are also the only record of its progress.

Each line is appended as its request ends, and its `id` says which request that was:

    batch_req_<format version>_<digest of the input>_<of the model's name and rounding>_<of its weights>_<line number>

So there is no second file to fall out of step. A kill can tear only the last line, which the next run cuts off.
"""

import fcntl
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec
import xxhash

from baton.common.errors import UserError
from baton.deploy.batch.input_file import InputFile, Line, State
from baton.router.front.fragments import encode
from baton.router.intake.errors import RequestError

VERSION = 1

_ID = re.compile(
    r"batch_req_v(?P<version>\d+)_(?:(?P<input>[^_]+)_(?P<model>[^_]+)_(?P<weights>[^_]+)_(?P<line>\d{1,18})$)?"
)
_CURE = "choose another output file, or delete this one to start again"


class _Result(msgspec.Struct):
    id: str
    error: Any = None


class OutputFile:
    """`read_earlier` and then `begin` check it. It changes only once all of it is known to be this batch's."""

    def __init__(self, path: Path, file: io.FileIO, requests: InputFile, model: str) -> None:
        self._path = path
        self._file = file
        self._requests = requests
        self._model = xxhash.xxh32_hexdigest(os.fsencode(model))
        self._id_prefix = f"batch_req_v{VERSION}_{requests.digest}_{self._model}_"
        self._weights = ""
        self._earlier_weights: set[str] = set()
        self._torn_at: int | None = None
        self._lacks_line_end = False
        self.errors = 0

    def add_reply(self, line: Line, request_id: str, body: bytes) -> None:
        self._add(line, {"status_code": 200, "request_id": request_id, "body": msgspec.Raw(body)}, error=None)

    def add_error(self, line: Line, refusal: RequestError) -> None:
        """OpenAI's readers look for the cause in `response`, and vLLM's in `error`."""
        response = {"status_code": refusal.status, "request_id": f"req_{uuid4().hex}", "body": refusal.body()}
        code = refusal.code or ("server_error" if refusal.status >= 500 else "invalid_request")
        self._add(
            line, response, {"code": code, "message": refusal.message, "param": refusal.param, "line": line.number}
        )
        self.errors += 1

    def _add(self, line: Line, response: object, error: object) -> None:
        result = {"id": f"{self._id_prefix}{self._weights}_{line.number}", "custom_id": line.custom_id}
        unwritten = memoryview(encode(result | {"response": response, "error": error}) + b"\n")
        with _writing(self._path):
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._requests.states[line.number] = State.NOTHING_TO_DO

    def read_earlier(self) -> None:
        """Marks the lines that have results."""
        end = 0
        with self._path.open("rb") as earlier:
            for number, raw in enumerate(earlier, 1):
                if raw.strip():
                    result = _decode(raw)
                    if result is None and self._is_torn(raw):
                        self._torn_at = end
                        return
                    self._take(number, result)
                end += len(raw)
                self._lacks_line_end = not raw.endswith(b"\n")

    def begin(self, weights: str) -> None:
        """`weights` is the digest of those that will give the results."""
        if self._earlier_weights - {weights}:
            raise UserError(f"{self._path} holds results from before the model's weights changed; {_CURE}.")
        self._weights = weights
        with _writing(self._path):
            if self._torn_at is not None:
                self._file.truncate(self._torn_at)
            if self._lacks_line_end:
                self._file.write(b"\n")

    def _is_torn(self, raw: bytes) -> bool:
        """With no result before it, only its own first bytes can show that the file is this batch's."""
        beginning = b'{"id":"' + self._id_prefix.encode()
        follows_results = self._requests.unfinished < self._requests.requests
        return not raw.endswith(b"\n") and (follows_results or beginning.startswith(raw[: len(beginning)]))

    def _take(self, number: int, result: _Result | None) -> None:
        path, states = self._path, self._requests.states
        found = _ID.match(result.id) if result else None
        if found and int(found["version"]) > VERSION:
            raise UserError(f"{path} was written by a later release of Baton; upgrade to resume it, or {_CURE}.")
        if not (result and found and found["line"]):
            raise UserError(f"Line {number} of {path} is not a result of `baton run-batch`; {_CURE}.")
        line = int(found["line"])
        if found["input"] != self._requests.digest or line >= len(states):
            raise UserError(f"{path} belongs to another input than {self._requests.path}; {_CURE}.")
        if found["model"] != self._model:
            raise UserError(f"{path} holds the results of another model, or another --quantization; {_CURE}.")
        self._earlier_weights.add(found["weights"])
        states[line] = State.NOTHING_TO_DO
        self.errors += result.error is not None


@contextmanager
def open_output(path: Path, requests: InputFile, model: str) -> Iterator[OutputFile]:
    """A pipe or a terminal has no past, so it gets every result."""
    with _writing(path):
        file = io.FileIO(path, "a")
    with file:
        results = OutputFile(path, file, requests, model)
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            yield results
            return
        with _writing(path):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another `baton run-batch` is writing {path}.") from None
            results.read_earlier()
        yield results
        with _writing(path):
            os.fsync(file)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def _decode(raw: bytes) -> _Result | None:
    try:
        return msgspec.json.decode(raw, type=_Result)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
