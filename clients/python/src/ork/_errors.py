"""What can go wrong."""


class Error(Exception):
    """Any failure. The message names the cause."""


class InvalidError(Error, ValueError):
    """An argument is wrong: a type, a shape or an id."""


class LimitError(Error):
    """A quota or the daemon's memory budget has no room."""


class DeclinedError(Error):
    """The backend that was named cannot run the operation."""


class FaultError(Error):
    """A device failed, and no other could take over."""


class DisconnectedError(Error, ConnectionError):
    """The daemon cannot be reached, or has gone. Connect again, and load the weights again."""
