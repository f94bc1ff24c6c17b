"""Networks with the layers of well-known ones, in the nodes that PyTorch's exporter writes."""

from builder import Builder


def encoder_layer(b: Builder, x: str, width: int, heads: int, mask: str | None = None) -> str:
    """One of CLIP's layers, which takes its batch and length from the shape of its input."""
    normed = b.norm(x, width)
    sizes = [b("Unsqueeze", b("Gather", b("Shape", normed), axis), [0]) for axis in (0, 1)]
    by_head = b("Concat", *sizes, [heads], [width // heads], axis=0)
    q, k, v = (
        b("Transpose", b("Reshape", b.linear(normed, width, width), by_head), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    root = (width // heads) ** -0.25
    logits = b("MatMul", b("Mul", q, root), b("Mul", k, root))
    shares = b("Softmax", b("Add", logits, mask) if mask else logits, axis=-1)
    mixed = b("Transpose", b("MatMul", shares, v), perm=[0, 2, 1, 3])
    mixed = b("Reshape", mixed, b("Concat", *sizes, [width], axis=0))
    x = b("Add", x, b.linear(mixed, width, width))

    wide = b.linear(b.norm(x, width), width, 4 * width)
    activated = b("Mul", wide, b("Sigmoid", b("Mul", wide, 1.702)))
    return b("Add", x, b.linear(activated, 4 * width, width))


def clip() -> bytes:
    """The image encoder of CLIP ViT-B/32."""
    b, width = Builder(), 768
    image = b.input("image", ["batch", 3, 224, 224])
    patches = b("Conv", image, b.normal(width, 3, 32, 32, deviation=0.02), strides=[32, 32])
    patches = b("Transpose", b("Reshape", patches, [0, width, -1]), perm=[0, 2, 1])
    batch = b("Slice", b("Shape", image), [0], [1])
    first = b("Expand", b.normal(width), b("Concat", batch, [1, 1], axis=0))
    x = b.norm(b("Add", b("Concat", first, patches, axis=1), b.normal(50, width)), width)
    for _ in range(12):
        x = encoder_layer(b, x, width, 12)
    pooled = b.norm(b("Gather", x, 0, axis=1), width)
    return b.model(b("MatMul", pooled, b.normal(width, 512, deviation=width**-0.5)))


def decoder(layers: int = 12, width: int = 768, heads: int = 12) -> bytes:
    """GPT-2's layers for one token. Each takes its cache as inputs, and returns it longer."""
    b, caches = Builder(), list[str]()
    x, by_head = b.input("x", ["batch", "length", width]), [0, 0, heads, width // heads]
    for _ in range(layers):
        parts = b.several(3, "Split", b.linear(b.norm(x, width), width, 3 * width), axis=2)
        q, *new = (b("Transpose", b("Reshape", it, by_head), perm=[0, 2, 1, 3]) for it in parts)
        for rows in new:
            past = b.input(f"past{len(caches)}", ["batch", heads, "past", width // heads])
            caches.append(b("Concat", past, rows, axis=2))
        scores = b("MatMul", q, b("Transpose", caches[-2], perm=[0, 1, 3, 2]))
        shares = b("Softmax", b("Mul", scores, (width // heads) ** -0.5), axis=-1)
        mixed = b("Transpose", b("MatMul", shares, caches[-1]), perm=[0, 2, 1, 3])
        x = b("Add", x, b.linear(b("Reshape", mixed, [0, 0, width]), width, width))
        wide = b("Relu", b.linear(b.norm(x, width), width, 4 * width))
        x = b("Add", x, b.linear(wide, 4 * width, width))
    return b.model(x, *caches)


def resnet50() -> bytes:
    b = Builder()
    x = b("Relu", b.conv(b.input("image", ["batch", 3, 224, 224]), 3, 64, 7, 2))
    x, channels = b("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for narrow, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if block == 0 and narrow > 64 else 1
            y = b("Relu", b.conv(x, channels, narrow))
            y = b.conv(b("Relu", b.conv(y, narrow, narrow, 3, stride)), narrow, 4 * narrow)
            shortcut = x if block else b.conv(x, channels, 4 * narrow, 1, stride)
            x, channels = b("Relu", b("Add", y, shortcut)), 4 * narrow
    pooled = b("Flatten", b("GlobalAveragePool", x))
    weight = b.normal(1000, channels, deviation=channels**-0.5)
    return b.model(b("Gemm", pooled, weight, b.normal(1000), transB=1))


def yolov8n() -> bytes:
    """The convolutions of YOLOv8n at 640 by 640, as far as the raw boxes and scores."""
    b = Builder()

    def conv(x: str, inputs: int, outputs: int, size: int = 1, stride: int = 1) -> str:
        y = b.conv(x, inputs, outputs, size, stride)
        return b("Mul", y, b("Sigmoid", y))

    def join(*parts: str) -> str:
        return b("Concat", *parts, axis=1)

    def block(x: str, inputs: int, outputs: int, repeats: int = 1, adds: bool = False) -> str:
        half = outputs // 2
        parts = b.several(2, "Split", conv(x, inputs, outputs), [half, half], axis=1)
        for _ in range(repeats):
            y = conv(conv(parts[-1], half, half, 3), half, half, 3)
            parts.append(b("Add", parts[-1], y) if adds else y)
        return conv(join(*parts), half * len(parts), outputs)

    def doubled(x: str) -> str:
        return b("Resize", x, "", [1.0, 1.0, 2.0, 2.0], mode="nearest")

    def head(x: str, inputs: int, outputs: int) -> str:
        return b.conv(conv(conv(x, inputs, outputs, 3), outputs, outputs, 3), outputs, outputs)

    stages = [conv(b.input("image", [1, 3, 640, 640]), 3, 16, 3, 2)]
    for width, repeats in [(32, 1), (64, 2), (128, 2), (256, 1)]:
        stages.append(block(conv(stages[-1], width // 2, width, 3, 2), width, width, repeats, True))
    pools = [conv(stages[4], 256, 128)]
    for _ in range(3):
        pools.append(b("MaxPool", pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
    top = conv(join(*pools), 512, 256)
    between = block(join(doubled(top), stages[3]), 384, 128)
    fine = block(join(doubled(between), stages[2]), 192, 64)
    medium = block(join(conv(fine, 64, 64, 3, 2), between), 192, 128)
    coarse = block(join(conv(medium, 128, 128, 3, 2), top), 384, 256)
    scales = [(fine, 64), (medium, 128), (coarse, 256)]
    found = [join(head(x, width, 64), head(x, width, 80)) for x, width in scales]
    return b.model(b("Concat", *(b("Reshape", x, [1, 144, -1]) for x in found), axis=2))
