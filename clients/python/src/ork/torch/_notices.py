"""Lines for the user. They are logged, since a warning would be an error under `-W error`."""

from __future__ import annotations

import logging

from .._errors import Error

_said: set[object] = set()


def left_to_pytorch(reason: str | Error) -> None:
    """Says so, once for each reason. Errors of one kind differ only in their figures."""
    topic = reason if isinstance(reason, str) else type(reason)
    if topic not in _said:
        _said.add(topic)
        logging.getLogger("ork").warning("ork: some layers stay with PyTorch: %s", reason)
