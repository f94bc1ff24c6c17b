"""Multiply numpy arrays and PyTorch tensors through the Ork daemon.

client = ork.connect()
w = client.load(array)  # N rows of K
y = w.matmul(x)         # x @ array.T

`ork.torch.accelerate(model)` moves a whole model's linear layers there.
"""

import importlib
from types import ModuleType

from ._client import Backend, Client, Precision, Priority, Route, Weight, connect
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
    "Priority",
    "Route",
    "Weight",
    "connect",
]


def __getattr__(name: str) -> ModuleType:
    """Imports a framework's module at its first use, since the framework may not be installed."""
    if name in ("onnxruntime", "torch"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
