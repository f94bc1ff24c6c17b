import numpy as np
import pytest
import torch

import ork

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("w_type", FLOATS)
@pytest.mark.parametrize("x_type", FLOATS)
def test_parameters_of_any_type_and_layout(client, w_type, x_type):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(70, 33).to(w_type).T)
    x = torch.randn(2, 5, 140).to(x_type).requires_grad_()[..., ::2]
    w = client.load(weight)
    y, expected = w.matmul(x, precision="high"), x.double() @ weight.double().T
    assert w.type == {torch.float16: "f16", torch.bfloat16: "bf16"}.get(w_type, "f32")
    assert (type(y), y.dtype, y.shape) == (torch.Tensor, torch.float32, expected.shape)
    assert (y - expected).norm() / expected.norm() < 2e-3


def test_integers_ids_and_arrays(client):
    w = client.load(torch.tensor([[1, 2], [3, 4]]))
    y = w.matmul(torch.tensor([10, 1]))
    assert (y.dtype, y.tolist()) == (torch.int32, [12, 34])
    assert isinstance(w.matmul([10, 1]), np.ndarray)
    rows = client.load(torch.eye(2)).get_rows(torch.tensor([1]))
    assert torch.equal(rows, torch.tensor([[0.0, 1]]))
    experts = client.load(torch.tensor([[[2.0]], [[3.0]]]))
    y = experts.matmul_id(torch.tensor([[5.0]]), torch.tensor([[1, 0]]))
    assert torch.equal(y, torch.tensor([[[15.0], [10.0]]]))


def test_out(client):
    w = client.load(torch.tensor([[1.0, 1], [1, -1]]))
    for out in [torch.empty(2, 2), torch.empty(2, 2).T]:
        assert w.matmul(torch.tensor([[3.0, 2], [5, 1]]), out=out) is out
        assert out.tolist() == [[5, 1], [6, 4]]


def test_autograd_learns_that_out_was_overwritten(client):
    saved = torch.ones(1)
    loss = (saved * torch.ones(1, requires_grad=True)).sum()
    client.load([[2.0]]).matmul([3.0], out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": torch.ones(2, device="meta")}, "no dense tensor"),
        ({"x": torch.ones(2).to_sparse()}, "no dense tensor"),
        ({"x": torch.ones(2, dtype=torch.bool)}, "bool"),
        ({"x": [1, 1], "out": torch.empty(2, dtype=torch.bfloat16)}, "bfloat16, and must be"),
        ({"x": [1, 1], "out": torch.empty(2, requires_grad=True)}, "requires a gradient"),
        ({"x": [1, 1], "out": torch.empty(1).expand(2)}, "share memory"),
    ],
)
def test_wrong_tensors_name_the_cause(client, arguments, cause):
    with pytest.raises(ork.InvalidError, match=cause):
        client.load(torch.eye(2)).matmul(**arguments)
