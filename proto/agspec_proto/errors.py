"""The errors that a user can mend."""


class UserError(Exception):
    """Its message names the cause. A command prints it in place of a traceback."""
