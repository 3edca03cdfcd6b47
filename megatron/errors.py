"""The one exception that is shown to users as a message, without a traceback."""


class UserError(ValueError):
    """Bad input. The text names the flag, file or line, and the fix."""
