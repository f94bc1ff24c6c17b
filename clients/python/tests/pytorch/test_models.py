"""Models of each kind give PyTorch's result, and the daemon does the work."""

import copy
import sys
import types

import pytest
import torch
from torch import nn

import ork
from checks import AUTO, HIGH, assert_close, perceptron, products, routes


def test_the_default_daemon_runs_the_model_in_place(client, monkeypatch, caplog):
    monkeypatch.setenv("ORK_SOCKET", str(client.socket))
    model, x = perceptron(), torch.randn(20, 64)
    expected, description, before = model(x), repr(model), products(client)
    assert ork.torch.accelerate(model) is model
    assert_close(model(x), expected)
    assert (products(client) - before, routes(model)) == (2, {"cpu"})
    assert (repr(model), caplog.messages) == (description, [])


@pytest.fixture(scope="module")
def board():
    with ork.connect(simulate="rk3588") as client:
        yield client


@pytest.mark.parametrize("backend", ["cpu", "npu"])
@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, HIGH), (torch.float16, AUTO), (torch.bfloat16, AUTO)]
)
@torch.no_grad()
def test_a_transformer_on_the_cpu_and_the_simulated_npu(board, backend, dtype, limit):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(dtype).eval(), torch.randn(2, 12, 64).to(dtype)
    expected, before = copy.deepcopy(model).double()(x.double()), products(board, backend)
    y = ork.torch.accelerate(model, board, backend=backend)(x)
    assert (y.dtype, products(board, backend) - before, routes(model)) == (dtype, 4, {backend})
    assert_close(y, expected, limit)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.inference_mode()
def test_a_padded_batch(client):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 6, 64), torch.arange(6) >= torch.tensor([[6], [2]])
    expected = model(x, src_key_padding_mask=padding)
    assert_close(ork.torch.accelerate(model, client)(x, src_key_padding_mask=padding), expected)
    assert routes(model) == {"cpu"}


@pytest.mark.parametrize(
    ("x", "route"),
    [
        (torch.arange(64.0), "cpu"),
        (torch.arange(1536.0).view(2, 3, 4, 64), "cpu"),
        (torch.arange(640.0).view(64, 10).T, "cpu"),
        (torch.arange(64.0).expand(3, 64), "cpu"),
        (torch.arange(128.0).view(2, 64)[1], "cpu"),
        (torch.empty(2, 0, 64), "torch: an input is empty"),
    ],
)
def test_inputs_of_any_shape_and_layout(client, x, route):
    model = nn.Linear(64, 8)
    expected = model(x)
    assert_close(ork.torch.accelerate(model, client)(x), expected)
    assert ork.torch.routes(model)[""].startswith(route)


@pytest.mark.parametrize("x", [torch.ones(63), torch.ones(64).half(), torch.tensor(1.0)])
def test_wrong_inputs_get_pytorchs_error(client, x, caplog):
    with pytest.raises(RuntimeError):
        ork.torch.accelerate(perceptron(), client)(x)
    assert caplog.messages == []


def test_rounded_weights_take_half_the_memory(socket):
    client, model, x = ork.connect(socket, name="rounded"), perceptron(), torch.randn(20, 64)
    expected = model(x)
    ork.torch.accelerate(model, client, round_weights=True)
    (session,) = [it for it in client.status()["clients"] if it["name"] == "rounded"]
    assert session["weight_bytes"] == 2 * (64 * 96 + 96 * 32)
    assert_close(model(x), expected, AUTO)
    assert (routes(model), model[0].weight.dtype) == ({"cpu"}, torch.float32)


class Adapted(nn.Linear):
    def forward(self, x, scale=1):
        return super().forward(x) + scale * x


class Signed(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.sign())


def test_subclasses_and_hooks_keep_their_behaviour(client):
    model, x = nn.Sequential(Adapted(64, 64), Signed(64, 64), nn.Linear(64, 8)), torch.randn(64)
    model[2].register_forward_hook(lambda _module, _inputs, y: -y)
    expected, scaled = model(x), model[0](x, scale=3)
    assert_close(ork.torch.accelerate(model, client)(x), expected)
    assert_close(model[0](x, scale=3), scaled)
    assert ork.torch.routes(model) == {"0": "cpu", "1": "not called", "2": "cpu"}
    assert isinstance(model[0], Adapted)
    assert type(model[2])(2, 3)(torch.ones(2)).shape == (3,)


class Conv1D(nn.Module):
    """It stands in for the class in transformers."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(64, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x @ self.weight + self.bias


def test_gpt2s_layer_and_its_gradient(client, monkeypatch):
    utilities = types.SimpleNamespace(Conv1D=Conv1D)
    monkeypatch.setitem(sys.modules, "transformers.pytorch_utils", utilities)
    plain, x = Conv1D(), torch.randn(3, 5, 64)
    model = ork.torch.accelerate(copy.deepcopy(plain), client)
    assert_close(model(x), plain(x))
    for each in (plain, model):
        each(x).square().sum().backward()
    assert_close(model.weight.grad, plain.weight.grad)
    assert routes(model) == {"cpu"}


def test_gradients_are_right_and_training_moves_to_pytorch(client):
    plain = perceptron()
    model = ork.torch.accelerate(copy.deepcopy(plain), client)
    for route in ["cpu", "torch: gradients are being computed"]:
        x, gradients = torch.randn(2, 3, 64, requires_grad=True), []
        for each in (model, plain):
            gradients.append(torch.autograd.grad(each(x).square().sum(), [x, *each.parameters()]))
        for gradient, expected in zip(*gradients):
            assert_close(gradient, expected)
        assert routes(model) == {route}
    with torch.no_grad():
        assert_close(model(x), plain(x))
    assert routes(model) == {"cpu"}
