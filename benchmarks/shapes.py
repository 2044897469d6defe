"""The shapes of the parameter trees that the optimizers step."""

Shapes = list[tuple[int, ...]]


def _resnet50() -> Shapes:
    kernels: Shapes = [(7, 7, 3, 64)]
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        kernels.append((1, 1, inputs, 4 * width))
        for _ in range(blocks):
            kernels += [(1, 1, inputs, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            inputs = 4 * width
    with_norms = [shape for kernel in kernels for shape in (kernel, kernel[-1:], kernel[-1:])]
    return [*with_norms, (2048, 1000), (1000,)]


def _dense(inputs: int, outputs: int) -> Shapes:
    return [(inputs, outputs), (outputs,)]


def _bert_base(width: int = 768) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    embeddings: Shapes = [(30522, width), (512, width), (2, width)]
    attention = 4 * _dense(width, width) + norm
    mlp = _dense(width, 4 * width) + _dense(4 * width, width) + norm
    return embeddings + norm + 12 * (attention + mlp) + _dense(width, width)


def _gpt2(width: int = 768) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    attention = norm + _dense(width, 3 * width) + _dense(width, width)
    mlp = norm + _dense(width, 4 * width) + _dense(4 * width, width)
    return [(50257, width), (1024, width), *12 * (attention + mlp), *norm]


GPT, MATRICES = "GPT-2", "ten matrices of 768 x 3072"
RESNET, BERT, HUGE, TINY = "ResNet-50", "BERT-base", "one 25M leaf", "ten tiny leaves"
TREES: dict[str, Shapes] = {
    RESNET: _resnet50(),
    BERT: _bert_base(),
    GPT: _gpt2(),
    MATRICES: [(768, 3072) for _ in range(10)],
    HUGE: [(5000, 5000)],
    TINY: 5 * _dense(8, 8),
}
