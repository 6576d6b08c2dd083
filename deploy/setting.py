"""A flag, a key of the config file or a variable, before it is checked against the config."""

from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from baton.common.errors import UserError
from baton.common.options import Positive


@dataclass(frozen=True, slots=True)
class Setting:
    """One value as the user wrote it."""

    name: str
    text: str | None  # None asks for the default
    where: str  # how an error names it, such as "--port" or "'port' (baton.yaml, line 3)"

    @property
    def is_on(self) -> bool:
        try:
            return self.text is not None and TypeAdapter(bool).validate_python(self.text)
        except ValidationError:
            raise UserError(f"{self.where} should be true or false, not {self.text!r}.") from None

    @property
    def ranks(self) -> int:
        try:
            return 1 if self.text is None else TypeAdapter[int](Positive).validate_python(self.text)
        except ValidationError:
            raise UserError(f"{self.where} should be a number of ranks, not {self.text!r}.") from None


def plain_name(spelling: str) -> str:
    return spelling.replace("-", "_").lstrip("_").lower()
