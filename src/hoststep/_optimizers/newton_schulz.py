"""Muon's Newton-Schulz iteration, in bf16, on a stack of matrices."""

import torch
from torch import Tensor

_CACHED_ELEMENTS = 2**18
"""A CPU takes this many at once, so that all the turns find them in its cache."""
_SMALL_PRODUCT = 2**24
"""Above this many multiplications, a CPU gains nothing by taking matrices together."""


def _has_fast_bfloat16(device: torch.device) -> bool:
    """Without oneDNN, torch multiplies bf16 matrices in a plain loop."""
    if device.type != "cpu":
        return True
    onednn = torch.backends.mkldnn
    usable = onednn.is_available() and onednn.enabled
    return bool(usable and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _iterate(x: Tensor, a: float, b: float, c: float, steps: float, eps: float) -> Tensor:
    """`x` is bf16 and wide, so that x x^T is the smaller product."""
    # bf16 products add up in fp32 and are then rounded, so this is the same arithmetic.
    dtype = torch.bfloat16 if _has_fast_bfloat16(x.device) else torch.float32

    def rounded(values: Tensor) -> Tensor:
        return values.bfloat16().to(dtype)

    # Line by line first, since the order of a longer sum depends on the size of the batch.
    lengths = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32)
    norms = torch.linalg.vector_norm(lengths, dim=1, keepdim=True)
    x = rounded(x / norms.bfloat16().clamp(min=eps))
    for _ in range(int(steps)):
        gram = rounded(x @ x.mT)
        polynomial = rounded(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        x = rounded(torch.baddbmm(x, polynomial, x, beta=a))
    return x


def orthogonalised(matrices: Tensor, *settings: float) -> Tensor:
    """Each turn maps a singular value s to a s + b s^3 + c s^5. `settings` are `_iterate`'s."""
    _, rows, columns = matrices.shape
    if not matrices.numel():
        return matrices
    result = torch.empty(matrices.shape, dtype=matrices.dtype, device=matrices.device)
    source, target = (matrices.mT, result.mT) if rows > columns else (matrices, result)
    together = len(matrices)
    if matrices.is_cpu:
        is_small = rows * columns * min(rows, columns) <= _SMALL_PRODUCT
        together = max(_CACHED_ELEMENTS // (rows * columns), 2) if is_small else 1
    for some, place in zip(source.split(together), target.split(together), strict=True):
        x = some.to(torch.bfloat16, memory_format=torch.contiguous_format).contiguous()
        place.copy_(_iterate(x, *settings))
    return result
