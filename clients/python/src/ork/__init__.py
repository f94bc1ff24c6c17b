"""Multiply numpy arrays through the Ork daemon.

client = ork.connect()
w = client.load(array)  # N rows of K
y = w.matmul(x)         # x @ array.T
"""

from ._client import Backend, Client, Precision, Route, Weight, connect
from ._errors import DeclinedError, DisconnectedError, Error, FaultError, InvalidError, LimitError

__all__ = [
    "Backend",
    "Client",
    "DeclinedError",
    "DisconnectedError",
    "Error",
    "FaultError",
    "InvalidError",
    "LimitError",
    "Precision",
    "Route",
    "Weight",
    "connect",
]
