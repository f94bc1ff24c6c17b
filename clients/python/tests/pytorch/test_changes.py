"""Whatever is done to a model afterwards, its results are those of its present weights."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune

import ork
from checks import assert_close, perceptron, routes

# The first two change an element that is not among those sampled.
CHANGES = {
    "in place": lambda it: it.weight[1, 1].add_(100),
    "through data": lambda it: it.weight.data[1, 1].add_(100),
    "through numpy": lambda it: it.weight.detach().numpy().fill(1),
    "new data": lambda it: setattr(it.weight, "data", it.weight.data.T),
    "new parameter": lambda it: setattr(it, "weight", nn.Parameter(torch.randn(5, 64))),
    "state": lambda it: it.load_state_dict(nn.Linear(64, 64, bias=False).state_dict()),
    "new bias": lambda it: setattr(it, "bias", nn.Parameter(torch.randn(64))),
    "shared memory": lambda it: it.share_memory(),
    "type": lambda it: it.bfloat16(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_a_changed_weight_is_loaded_again(client, change):
    layer = ork.torch.accelerate(nn.Linear(64, 64, bias=False), client, precision="high")
    change(layer)
    x = torch.randn(3, 64).to(layer.weight.dtype)
    assert_close(layer(x), nn.functional.linear(x, layer.weight, layer.bias))
    assert routes(layer) == {"cpu"}


def test_an_unchanged_weight_is_loaded_once(client, monkeypatch):
    model = ork.torch.accelerate(perceptron(), client)
    monkeypatch.delattr(ork.Client, "load")
    model.state_dict()
    model(torch.randn(64))
    assert routes(model) == {"cpu"}


@torch.no_grad()
def test_tied_weights_stay_tied(client):
    model, tokens = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50)), torch.arange(4)
    model[1].weight = model[0].weight
    ork.torch.accelerate(model, client)[0].weight.data[1, 1] = 100
    assert_close(model(tokens), model[0](tokens) @ model[0].weight.T + model[1].bias)
    assert (model[1].weight is model[0].weight, routes(model)) == (True, {"cpu"})


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "change", [parametrizations.weight_norm, lambda it: prune.l1_unstructured(it, "weight", 0.5)]
)
@torch.no_grad()
def test_a_computed_weight_stays_with_pytorch(client, change, is_first):
    plain, x = nn.Linear(64, 8), torch.randn(64)
    layer = copy.deepcopy(plain)
    steps = [change, lambda it: ork.torch.accelerate(it, client)]
    for step in steps if is_first else reversed(steps):
        step(layer)
    expected = change(plain)(x)
    assert torch.equal(layer(x), expected)
    assert torch.equal(copy.deepcopy(layer)(x), expected)


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    assert b"ork" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_copies_and_files_need_no_ork(client):
    model, x = perceptron(), torch.randn(64)
    expected, other = model(x), perceptron()
    ork.torch.accelerate(model, client)
    other.load_state_dict(saved_and_loaded(model.state_dict(), weights_only=True))
    for each in [other, copy.deepcopy(model), saved_and_loaded(model, weights_only=False)]:
        assert type(each[0]) is nn.Linear
        assert torch.equal(each(x), expected)
    assert_close(model(x), expected)
    assert routes(model) == {"cpu"}


CAPTURES = {
    "trace": torch.jit.trace,
    "script": lambda model, _: torch.jit.script(model),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "compile": lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True),
    "vmap": lambda model, _: torch.vmap(model),
}


@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_no_result_is_captured_as_a_constant(client, capture):
    plain, x = perceptron(), torch.randn(3, 64)
    model = ork.torch.accelerate(copy.deepcopy(plain), client)
    assert_close(capture(model, torch.zeros(3, 64))(x), plain(x))


def test_code_that_uses_data_still_compiles(client):
    layer = ork.torch.accelerate(nn.Linear(4, 4), client)
    compiled = torch.compile(lambda x: x + layer.weight.data, backend="eager", fullgraph=True)
    assert torch.equal(compiled(torch.ones(4)), layer.weight + 1)


@torch.no_grad()
def test_autocast_and_forward_derivatives_stay_with_pytorch(client):
    plain, x = perceptron(), torch.randn(3, 64)
    model = ork.torch.accelerate(copy.deepcopy(plain), client)
    with torch.autocast("cpu"):
        assert torch.equal(model(x), plain(x))
    assert routes(model) == {"torch: autocast is on"}
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        assert torch.equal(*(forward_ad.unpack_dual(it(dual)).tangent for it in (model, plain)))
