"""The error that users see as one sentence, with no traceback."""


class UserError(Exception):
    """A model, flag or machine that Baton cannot work with. The message names the cause and the cure."""
