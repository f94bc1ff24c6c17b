"""A model's session, which is opened again after a fork or a restart of the daemon."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .._client import Client, connect
from .._errors import DisconnectedError

# A daemon that cannot start takes seconds to fail a connection, so not every layer may try.
RETRY_SECONDS = 5.0


class Link:
    def __init__(self, client: Client | None) -> None:
        # A copy shares the session, and keeps it when the caller closes the original.
        self._client = copy.copy(client)
        self._is_up = client is not None
        self._retry_at, self._failure = 0.0, ""

    @contextmanager
    def session(self) -> Iterator[Client]:
        """The client. If the block finds it disconnected, the next block gets a new one."""
        client = self._client if self._client and self._is_up else self._connect()
        try:
            yield client
        except DisconnectedError:
            # Another thread may have replaced it already.
            if client is self._client:
                self._is_up = False
            raise

    def _connect(self) -> Client:
        if time.monotonic() < self._retry_at:
            raise DisconnectedError(self._failure)
        try:
            client = self._client.reconnect() if self._client else connect()
        except DisconnectedError as error:
            self._retry_at, self._failure = time.monotonic() + RETRY_SECONDS, str(error)
            raise
        self._client, self._is_up = client, True
        return client
