"""A request's tokens. The choices of a prompt share one copy of it, in each process and in each message."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import TypeVar, cast, overload
from weakref import WeakValueDictionary

from msgspec.structs import replace

from baton.common.messages import Command, Open, Read

C = TypeVar("C", bound=Command)


def stand_in(index: int) -> int:
    """For the number at that index of a tensor, which the host has not read. It is negative, unlike any token."""
    return -1 - index


class SharedPrompt:
    """It never changes."""

    def __init__(self, ids: Sequence[int]) -> None:
        self.ids = ids

    @cached_property
    def distinct(self) -> "array[int]":
        """Rising."""
        return array("i", sorted(set(self.ids)))

    def to_bytes(self) -> bytes:
        if isinstance(self.ids, memoryview) and isinstance(self.ids.obj, bytes):
            return self.ids.obj
        return array("i", self.ids).tobytes()


class Tokens(Sequence[int]):
    """A prompt, and then the request's own answer. A slice is a list."""

    __slots__ = ("_prompt_length", "answer", "prompt")

    def __init__(self, prompt: SharedPrompt, answer: Iterable[int] = ()) -> None:
        self.prompt = prompt
        self.answer = list(answer)
        self._prompt_length = len(prompt.ids)

    @staticmethod
    def copy_of(tokens: Sequence[int], prompt_length: int) -> "Tokens":
        if isinstance(tokens, Tokens):
            return tokens.copy()
        return Tokens(SharedPrompt(tokens[:prompt_length]), tokens[prompt_length:])

    def copy(self) -> "Tokens":
        return Tokens(self.prompt, self.answer)

    def append(self, token: int) -> None:
        self.answer.append(token)

    def put(self, position: int, token: int) -> None:
        """Replace a token of the answer, or add the next one."""
        index = position - self._prompt_length
        self.answer[index : index + 1] = [token]

    def replace_from(self, position: int, tokens: Iterable[int]) -> None:
        """Replace all the answer's tokens from that position on."""
        self.answer[position - self._prompt_length :] = tokens

    def __len__(self) -> int:
        return self._prompt_length + len(self.answer)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __iter__(self) -> Iterator[int]:
        return chain(self.prompt.ids, self.answer)

    @overload
    def __getitem__(self, where: int) -> int: ...

    @overload
    def __getitem__(self, where: slice) -> list[int]: ...

    def __getitem__(self, where: int | slice) -> int | list[int]:
        split = self._prompt_length
        if not isinstance(where, slice):
            position = range(len(self))[where]
            return self.prompt.ids[position] if position < split else self.answer[position - split]
        start, end, stride = where.indices(split + len(self.answer))
        assert stride == 1
        of_answer = self.answer[max(start - split, 0) : max(end - split, 0)]
        if start >= split:
            return of_answer
        return [*self.prompt.ids[start:end], *of_answer]


_received: WeakValueDictionary[bytes, SharedPrompt] = WeakValueDictionary()


def pack(commands: Iterable[C]) -> list[C]:
    """For one message. Each prompt goes once, and the later commands that have it name the first."""
    first_with: dict[SharedPrompt, int] = {}
    packed: list[Command] = []
    for command in commands:
        if isinstance(command, Open | Read) and isinstance(command.tokens, Tokens):
            prompt, answer = command.tokens.prompt, command.tokens.answer
            if prompt in first_with:
                packed.append(replace(command, tokens=answer, packed_prompt=first_with[prompt]))
            else:
                first_with[prompt] = len(packed)
                packed.append(replace(command, tokens=answer, packed_prompt=prompt.to_bytes()))
        else:
            packed.append(command)
    return cast(list[C], packed)


def unpack(commands: Iterable[C]) -> list[C]:
    """A prompt that this process still holds from an earlier message is shared too."""
    prompts: dict[int, SharedPrompt] = {}
    unpacked: list[Command] = []
    for index, command in enumerate(commands):
        if isinstance(command, Open | Read) and (given := command.packed_prompt) is not None:
            if isinstance(given, bytes):
                prompts[index] = _received.setdefault(given, SharedPrompt(memoryview(given).cast("i")))
            else:
                prompts[index] = prompts[given]
            unpacked.append(replace(command, tokens=Tokens(prompts[index], command.tokens), packed_prompt=None))
        else:
            unpacked.append(command)
    return cast(list[C], unpacked)
