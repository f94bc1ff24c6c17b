"""Seeded random graphs of views, arithmetic and products, among nodes that the daemon lacks."""

import math
import random

import numpy as np
import pytest

from builder import Builder


def grow(b, values, draw):
    """Adds a node that reads one of the latest values. Returns its name and shape."""
    x, shape = draw.choice(values[-4:])
    axis = draw.randrange(len(shape))
    size = shape[axis]

    def resized(new, at=axis):
        return [new if index == at else old for index, old in enumerate(shape)]

    match draw.randrange(12):
        case 0:
            order = draw.sample(range(len(shape)), len(shape))
            return b("Transpose", x, perm=order), [shape[index] for index in order]
        case 1:
            part = draw.choice([it for it in range(1, size + 1) if size % it == 0])
            split = [*shape[:axis], part, size // part, *shape[axis + 1 :]]
            return b("Reshape", x, split), split
        case 2:
            merged = [*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
            whole = b("Concat", b("Slice", b("Shape", x), [0], [axis]), merged[axis:], axis=0)
            return b("Reshape", x, whole), merged
        case 3:
            start, step = draw.randrange(size), draw.randint(1, 2)
            sliced = b("Slice", x, [start], [99999], [axis], [step])
            return sliced, resized(len(range(start, size, step)))
        case 4:
            return b("Concat", x, b("Neg", x), axis=axis), resized(2 * size)
        case 5:
            operands = [x, draw.choice([name for name, other in values if other == shape])]
            return b(draw.choice(["Add", "Sub"]), *draw.sample(operands, 2)), shape
        case 6:
            operands = [b.constant(b.normal(*resized(1))), x]
            return b(draw.choice(["Sub", "Mul"]), *draw.sample(operands, 2)), shape
        case 7:
            return b(draw.choice(["Softmax", "LogSoftmax"]), x, axis=axis), shape
        case 8:
            return b("Expand", b("ReduceMean", x, axes=[axis]), resized(3)), resized(3)
        case 9:
            return b(draw.choice(["Sin", "Tanh"]), x), shape
        case _:
            width = draw.randint(1, 9)
            return b.linear(x, shape[-1], width), resized(width, len(shape) - 1)


@pytest.mark.parametrize(
    "settings", [{"claim": "all"}, {"claim": "auto", "backend": "cpu"}], ids=str
)
def test_random_graphs(bench, settings):
    calls = 0
    for seed in range(60):
        b, draw = Builder(), random.Random(seed)
        values = [(b.input("x", ["a", "b", 6, 8]), [2, 3, 6, 8])]
        for _ in range(24):
            values.append(grow(b, values, draw))
        # A result may cancel to nearly nothing, so each is compared with a constant added.
        model = b.model(*(b("Add", name, 1.0) for name, _ in draw.sample(values[1:], 5)))
        x = np.random.default_rng(seed).standard_normal((2, 3, 6, 8), np.float32)

        [work] = bench.compare(model, {"x": x}, **settings)

        assert "MatMul" not in work.declined, seed
        calls += work.calls
    assert calls > 60
