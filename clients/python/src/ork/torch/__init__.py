"""Runs a PyTorch model's linear layers on the daemon, for inference.

`_modules` changes the model's classes so that each call reaches a `_layer`. That leaves the call to
PyTorch if `_declines` finds a reason or `_race` shows PyTorch to be faster. Otherwise `_product`
runs it over the model's `_link`, and first loads the weight again if `_watch` has seen it change.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TypeVar

from torch import nn

from .. import _native
from .._client import Backend, Client, Precision
from .._errors import InvalidError
from . import _modules
from ._layer import Layer
from ._link import Link
from ._notices import left_to_pytorch
from ._product import Product, Settings
from ._race import Races

__all__ = ["accelerate", "routes"]

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(
    model: _Model,
    client: Client | None = None,
    *,
    backend: Backend = "auto",
    precision: Precision = "auto",
    round_weights: bool = False,
) -> _Model:
    """Moves the model's linear layers to the daemon. It changes the model in place, and returns it.

    `client` is by default `ork.connect()`. At the backend "auto", PyTorch computes whatever the
    daemon cannot, or is slower at. A backend that is named runs the products, or raises.
    `round_weights` gives the daemon float32 weights as bfloat16, for its faster 8-bit kernels.
    """
    if not isinstance(model, nn.Module):
        raise InvalidError(f"the model is a {type(model).__name__}, and must be a torch.nn.Module")
    settings = Settings(_native.flags(backend, precision), backend != "auto", round_weights)
    link, layers = Link(client), {}
    races: defaultdict[object, Races] = defaultdict(Races)
    for module in _modules.find(model):
        weight, is_transposed = module.weight, _modules.is_transposed(module)
        shared = races[weight.shape, weight.dtype, is_transposed]
        shared.layers += 1
        product = Product(link, settings, is_transposed)
        layers[module] = Layer(product, None if settings.names_backend else shared)
        if not _modules.has_own_forward(module):
            layers[module].prepare(weight)
    # Only now, so that after an error above PyTorch still computes the whole model.
    for module, layer in layers.items():
        _modules.attach(module, layer)
    _modules.disable_fused_paths(model)
    if not layers:
        left_to_pytorch("the model has no linear layer that can be moved")
    return model


def routes(model: nn.Module) -> dict[str, str]:
    """Where each moved layer's latest call ran: a backend, or "torch: " and the reason."""
    layers = {name: _modules.layer_of(module) for name, module in model.named_modules()}
    return {name: layer.route for name, layer in layers.items() if layer}
