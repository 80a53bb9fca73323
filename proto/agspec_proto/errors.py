"""The errors that a user can mend."""


class UserError(Exception):
    """The error's message names the cause. A command prints the message in place of a traceback."""
