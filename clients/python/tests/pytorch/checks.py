"""What the tests of `ork.torch` share."""

import torch
from torch import nn

import ork

# Each row's error against float64, from docs/precision.md.
HIGH, AUTO = 2e-3, 2e-2


def perceptron():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32, bias=False)).eval()


def products(client, backend="cpu"):
    return next(it["ops"] for it in client.status()["backends"] if it["name"] == backend)


def routes(model):
    return set(ork.torch.routes(model).values())


def assert_close(y, expected, limit=HIGH):
    assert y.shape == expected.shape
    difference = torch.linalg.norm(y.double() - expected.double(), dim=-1)
    assert (difference <= limit * torch.linalg.norm(expected.double(), dim=-1)).all()
