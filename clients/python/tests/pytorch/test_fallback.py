"""Where the daemon is missing, full or slower, PyTorch runs the model and one line says why."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ork
from checks import assert_close, perceptron, products, routes
from ork.torch import _layer, _link, _product, _race
from processes import fork, running_daemon


def test_a_daemon_that_comes_goes_and_restarts(folder, monkeypatch, caplog):
    socket, now = folder / "ork.sock", time.monotonic
    monkeypatch.setenv("ORK_SOCKET", str(socket))
    model, x = perceptron(), torch.randn(64)
    expected = model(x)
    assert torch.equal(ork.torch.accelerate(model)(x), expected)
    (line,) = caplog.messages
    assert "cannot connect" in line
    assert "standalone=True" in line

    monkeypatch.setattr(time, "monotonic", lambda: now() + _link.RETRY_SECONDS)
    for _ in range(2):
        with running_daemon(socket):
            assert_close(model(x), expected)
            assert products(ork.connect()) == 2
    assert torch.equal(model(x), expected)
    assert all("cannot connect" in route for route in routes(model))


def test_layers_that_do_not_fit(tmp_path, caplog):
    (tmp_path / "ork.toml").write_text('[limits]\nper_user.weight_memory = "1 MiB"\n')
    model = nn.Sequential(nn.Linear(1024, 512), nn.Linear(512, 768), nn.Linear(768, 8))
    expected = model(x := torch.randn(1024))
    ork.torch.accelerate(model, ork.connect(config=tmp_path / "ork.toml"))
    assert_close(model(x), expected)
    *large, small = ork.torch.routes(model).values()
    assert all(route.startswith("torch: no room") for route in large)
    assert (small, len(caplog.messages)) == ("cpu", 1)


def test_other_types_and_models_without_linear_layers(client, caplog):
    model = ork.torch.accelerate(perceptron().double(), client)
    assert model(torch.ones(64).double()).dtype == torch.float64
    ork.torch.accelerate(nn.ReLU(), client)
    assert ["float64" in caplog.messages[0], "no linear layer" in caplog.messages[1]] == [True] * 2


def test_a_named_backend_and_wrong_arguments_raise(client, tmp_path, monkeypatch):
    monkeypatch.setenv("ORK_SOCKET", str(tmp_path / "absent"))
    model = perceptron()
    with pytest.raises(ork.DisconnectedError):
        ork.torch.accelerate(model, backend="cpu")
    with pytest.raises(ork.InvalidError, match="'gpu' is not known"):
        ork.torch.accelerate(model, client, backend="gpu")
    with pytest.raises(ork.InvalidError, match=r"must be a torch\.nn\.Module"):
        ork.torch.accelerate(model.state_dict(), client)
    assert routes(model) == set()


def test_a_forked_child_threads_and_a_closed_client():
    model, x = perceptron(), torch.randn(64)
    expected = model(x)
    with ork.connect(standalone=True) as client:
        ork.torch.accelerate(model, client, backend="cpu")

    def check(_=None):
        assert_close(model(x), expected)
        assert routes(model) == {"cpu"}

    assert fork(check)()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(40)))


@pytest.mark.parametrize(
    ("cost", "route"), [(1, "cpu"), (1.9, "torch: the daemon gains nothing at their size")]
)
@torch.no_grad()
def test_the_faster_side_takes_the_calls(client, monkeypatch, cost, route):
    """On this test's clock PyTorch takes 2 units, and the daemon takes `cost`."""
    clock = [0]

    def charge(owner, name, units):
        function = getattr(owner, name)

        def charged(*arguments):
            clock[0] += units
            return function(*arguments)

        monkeypatch.setattr(owner, name, charged)

    charge(_layer.Layer, "_linear", 2)
    charge(_product.Product, "_multiply", cost)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    layer, x = ork.torch.accelerate(nn.Linear(64, 8), client), torch.randn(64)
    taken = []
    for _ in range(2000):
        layer(x)
        taken.append(ork.torch.routes(layer)[""])
    assert taken.count(route) > 1950
    # The loser gets another turn, and another size has its own race.
    assert len(set(taken[_race.WARM_UP_CALLS + 2 * _race.TIMED_CALLS :])) > 1
    layer(torch.randn(100, 64))
    assert routes(layer) == {"cpu"}
