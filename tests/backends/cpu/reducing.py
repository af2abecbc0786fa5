"""Kernels that reduce, and rows for them that are laid out by hand."""

import math

import torch

from hoststep._backends import Row, Strides, Work, launch
from hoststep._ir import (
    Buffer,
    Kernel,
    line_max,
    line_sum,
    tensor_max,
    tensor_sum,
)

X, Y, ROWS, COLUMNS = (Buffer(name, torch.float32) for name in ("x", "y", "rows", "columns"))
RESULTS = [Buffer(f"result {number}", torch.float64) for number in range(4)]
SWITCH = Buffer("switch", torch.float32, uniform=True)
SCALED = X.load() * ROWS.load() * COLUMNS.load()


def by_line(buffers, term):
    each = (reduce(term, along) for reduce in (line_sum, line_max) for along in ("width", "height"))
    return Kernel("lines", [*buffers, *RESULTS], {}, dict(zip(RESULTS, each, strict=True)))


def of_whole(buffers, term):
    results = dict(zip(RESULTS, (tensor_sum(term), tensor_max(term)), strict=False))
    return Kernel("whole", [*buffers, *results], {}, results)


LINES, WHOLE = by_line([X], X.load()), of_whole([X], X.load())
SCALED_LINES, SCALED_WHOLE = (of([X, ROWS, COLUMNS], SCALED) for of in (by_line, of_whole))
SCALING = Kernel("scaling", [X, ROWS, COLUMNS], {X: SCALED})


def spread(*shape):
    """Of so many sizes that any other order of adding gives other bits."""
    return torch.randn(shape) * 2.0 ** torch.randint(-20, 20, shape)


def row_over(kernel, shape, tensors, **options):
    """Walks `shape` in order. Gives the row and its results, which start as rubbish."""
    planes, height, width = shape
    lengths = {"width": planes * height, "height": planes * width, None: 1}
    results = [torch.full((lengths[v.attr],), 7.0).double() for v in kernel.results.values()]
    tensors = [*tensors, *results]
    of_buffers = tuple(
        tensor.expand(shape).stride()[::-1]
        if buffer in kernel.walked and not tensor.expand(shape).is_contiguous()
        else None
        for buffer, tensor in zip(kernel.buffers, tensors, strict=True)
    )
    strides = Strides(shape[::-1], of_buffers) if any(of_buffers) else None
    device = torch.device("cpu")
    row = Row(kernel, math.prod(shape), strides, device, plane=shape[1:], planes=planes, **options)
    for place, tensor in enumerate(tensors):
        row.addresses[place] = tensor.data_ptr()
    return row, results


def results_of(kernel, shape, tensors, **options):
    row, results = row_over(kernel, shape, tensors, **options)
    launch([row], Work.KERNELS)
    return results
