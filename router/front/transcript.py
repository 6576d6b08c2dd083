"""Gathers the blocks or items of an agent's history into the messages that chat completions would have held.

An agent sends its whole history again with each request, so one refusal of something in it ends the conversation.
What a text model cannot read therefore becomes a note that says so. Only an image that the user has just sent
is refused.
"""

from collections.abc import Iterable
from typing import Any

from baton.router.intake import limits
from baton.router.intake.errors import RequestError
from baton.router.prompts.conversation import (
    Message,
    PastCall,
    PastFunction,
    Role,
    attachment_refusal,
    newest_of_user,
    text_of,
)

_FAILED = "[The call failed.]"
_IMAGES = ("image", "input_image", "image_url")


class Transcript:
    def __init__(self, field: str) -> None:
        self._field = field
        self._messages: list[Message] = []
        self._replying = False
        self._thinking: list[str] = []
        self._text: list[str] = []
        self._calls: list[PastCall] = []
        self._last_image: tuple[Message, str] | None = None  # with its type

    def add_message(self, role: Role, text: str, part_types: Iterable[str] = ()) -> None:
        self.end_reply()
        self._messages.append(Message(role, text))
        for kind in part_types:
            if role == "user" and kind in _IMAGES:
                self._last_image = self._messages[-1], kind

    def add_result(self, call_id: str | None, text: str, *, failed: bool = False) -> None:
        self.end_reply()
        if failed:
            text = f"{_FAILED}\n{text}".rstrip()
        self._messages.append(Message("tool", text, tool_call_id=call_id))

    def add_thinking(self, text: str) -> None:
        if text:
            self._replying = True
            self._thinking.append(text)

    def add_answer(self, text: str) -> None:
        self._replying = True
        self._text.append(text)

    def add_call(self, call_id: str | None, name: str, arguments: Any) -> None:
        if not isinstance(arguments, str | dict | None):
            arguments = {"arguments": arguments}
        self._replying = True
        self._calls.append(PastCall(id=call_id, function=PastFunction(name, arguments)))

    def end_reply(self) -> None:
        if self._replying:
            thinking = "\n".join(self._thinking) or None
            reply = Message("assistant", "".join(self._text), tool_calls=self._calls, reasoning_content=thinking)
            self._messages.append(reply)
            self._replying, self._thinking, self._text, self._calls = False, [], [], []

    def replace_with_summary(self, summary: str) -> None:
        self.end_reply()
        self._messages = [message for message in self._messages if message.role == "system"]
        self.add_message("user", f"[A summary of the conversation so far:]\n{summary}")

    def finish(self) -> list[Message]:
        self.end_reply()
        if not self._messages:
            raise RequestError(f"{self._field} must not be empty.", self._field)
        if len(self._messages) > limits.MESSAGES:
            message = f"{self._field} has more than {limits.MESSAGES} messages and tool results."
            raise RequestError(message, self._field)
        if self._last_image:
            shown_in, kind = self._last_image
            if shown_in is newest_of_user(self._messages):
                raise attachment_refusal(kind, self._field)
        return self._messages


def forget_thinking(messages: list[Message], *, keep_turns: int) -> None:
    """Keeps the thinking of the last turns only. A turn is all that follows one message of the user."""
    turns = 0
    for message in reversed(messages):
        if turns >= keep_turns:
            message.reasoning_content = None
        if message.role == "user":
            turns += 1


def add_instruction(messages: list[Message], text: str) -> None:
    if messages[0].role in ("system", "developer"):
        messages[0].content = f"{text_of(messages[0])}\n\n{text}"
    else:
        messages.insert(0, Message("system", text))
