"""The replies of OpenAI's POST /v1/responses. A stream ends with the whole response, so its text is kept."""

import time
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any
from uuid import uuid4

from baton.router.front.blocks import Block, BlockWriter, Event
from baton.router.front.responses_tools import Callee, built_in_call
from baton.router.generate.generation import Generation
from baton.router.intake.errors import TOO_LONG, RequestError
from baton.router.parsing.tool_calls import Reader
from baton.router.prompts.conversation import cut_arguments

_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_PART_TYPES = {"thinking": "reasoning_text", "text": "output_text"}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class _Stream:
    """Numbers a response's events, and writes those that are about the response as a whole."""

    def __init__(self, response_id: str, created: int, settings: Mapping[str, object]) -> None:
        self._head = {"id": response_id, "object": "response", "created_at": created, **settings}
        self._numbers = count()

    def event(self, kind: str, **fields: object) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def response(self, status: str, **fields: object) -> dict[str, Any]:
        unfinished: dict[str, object] = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**self._head, "store": False, "status": status, **unfinished, **fields}

    def begin(self) -> Iterator[Event]:
        yield self.event("created", response=self.response("in_progress"))
        yield self.event("in_progress", response=self.response("in_progress"))

    def fail(self, error: RequestError) -> Iterator[Event]:
        code = TOO_LONG if error.code == TOO_LONG else _FAILURE_CODES.get(error.status, "server_error")
        failure = {"code": code, "message": error.message}
        yield {"type": "error", "sequence_number": next(self._numbers), "param": error.param, **failure}
        yield self.event("failed", response=self.response("failed", error=failure))


def refusal_events(error: RequestError, settings: Mapping[str, object]) -> Iterator[Event]:
    """The whole stream of a response that never ran."""
    stream = _Stream(f"resp-{uuid4().hex}", int(time.time()), settings)
    yield from stream.begin()
    yield from stream.fail(error)


class ResponsesWriter(BlockWriter):
    def __init__(
        self,
        generation: Generation,
        reader: Reader,
        settings: Mapping[str, object],
        callees: Mapping[str, Callee],
        forced: bool,
    ) -> None:
        super().__init__(generation, reader, forced=forced, keeps_text=True)
        self._stream = _Stream(generation.id, generation.created, settings)
        self._callees = callees

    def begin(self) -> Iterator[Event]:
        return self._stream.begin()

    def ping(self) -> Event:
        """With the output so far, since some clients replace their copy of the response with this one."""
        output = [self._item(block) for block in self.blocks]
        if output:
            output[-1]["status"] = "in_progress"
        return self._stream.event("in_progress", response=self._stream.response("in_progress", output=output))

    def begin_block(self, block: Block) -> Iterator[Event]:
        yield self._stream.event("output_item.added", output_index=block.index, item=self._item(block, begun=False))
        if block.kind != "call":
            yield self._block_event("content_part.added", block, part=_part(block, ""))

    def grow_block(self, block: Block, text: str) -> Iterator[Event]:
        if block.kind != "call":
            yield self._block_event(f"{_PART_TYPES[block.kind]}.delta", block, delta=text, logprobs=[])
        elif self._callees[block.name].type == "function":  # another's input is known only once its JSON has ended
            yield self._block_event("function_call_arguments.delta", block, delta=text)

    def end_block(self, block: Block) -> Iterator[Event]:
        item = self._item(block)
        if block.kind != "call":
            yield self._block_event(f"{_PART_TYPES[block.kind]}.done", block, text=block.text, logprobs=[])
            yield self._block_event("content_part.done", block, part=_part(block, block.text))
        elif self._callees[block.name].type == "custom":
            yield self._block_event("custom_tool_call_input.delta", block, delta=item["input"])
            yield self._block_event("custom_tool_call_input.done", block, input=item["input"])
        elif self._callees[block.name].type == "function":
            yield self._block_event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
        yield self._stream.event("output_item.done", output_index=block.index, item=item)

    def last_events(self, error: RequestError | None) -> Iterator[Event]:
        if error is None:
            response = self.whole()
            yield self._stream.event(response["status"], response=response)
            return
        yield from self.begin_once()
        yield from self._stream.fail(error)

    def whole(self) -> dict[str, Any]:
        generation = self.generation
        usage = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.thinking_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }
        output = [self._item(block) for block in self.blocks]
        if not self.was_cut_short:
            return self._stream.response("completed", output=output, usage=usage)
        details = {"reason": "max_output_tokens"}
        return self._stream.response("incomplete", output=output, usage=usage, incomplete_details=details)

    def _item(self, block: Block, begun: bool = True) -> dict[str, Any]:
        item: dict[str, Any] = {"id": _item_id(block), "status": "in_progress"}
        if begun:
            item["status"] = "completed" if block.complete else "incomplete"
        if block.kind != "call":
            item["content"] = [_part(block, block.text)] if begun else []
            if block.kind == "thinking":
                return item | {"type": "reasoning", "summary": []}
            return item | {"type": "message", "role": "assistant"}
        callee = self._callees[block.name]
        item["call_id"] = f"call_{block.id}"
        if callee.type not in ("function", "custom"):
            arguments = cut_arguments(block.text.decode()) if begun else {}
            return item | {"type": f"{callee.type}_call", **built_in_call(callee, arguments)}
        item["name"] = callee.name
        if callee.namespace:
            item["namespace"] = callee.namespace
        if callee.type == "custom":
            return item | {"type": "custom_tool_call", "input": _custom_input(block) if begun else ""}
        return item | {"type": "function_call", "arguments": block.text if begun else ""}

    def _block_event(self, kind: str, block: Block, **fields: object) -> Event:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._stream.event(kind, item_id=_item_id(block), output_index=block.index, **fields)


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block, text: object) -> dict[str, object]:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(call: Block) -> str:
    """If the model did not write the one text that it was asked for, all that it wrote."""
    arguments = call.text.decode()
    text = cut_arguments(arguments).get("input")
    return text if isinstance(text, str) else arguments
