"""A tensor as a small SVG: a heat map for a small matrix, and a histogram for the rest."""

from __future__ import annotations

import math

import torch

_WIDTH, _HEIGHT = 272, 56
_BINS = 34
_MOST_CELLS = 320
_NEGATIVE, _NOT_FINITE = "#e8890c", "#e03131"


def real_numbers(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        tensor = tensor.abs()
    # A large tensor is summarised in single precision, to spare memory.
    return tensor.float() if tensor.numel() > 1 << 22 and tensor.dtype != torch.float64 else tensor.double()


def chart(numbers: torch.Tensor, colour: str) -> str:
    matrix = torch.atleast_2d(numbers.squeeze())
    if matrix.ndim == 2 and 0 < matrix.numel() <= _MOST_CELLS and max(matrix.shape) <= 64:
        return _heat_map(matrix, colour)
    return _histogram(numbers[numbers.isfinite()], colour)


def _heat_map(matrix: torch.Tensor, colour: str) -> str:
    """Stronger colour for a larger magnitude; orange below zero, and red for what is not finite."""
    rows, columns = matrix.shape
    side = max(2, min(16, _WIDTH // columns, 2 * _HEIGHT // rows))
    largest = matrix.nan_to_num(0, 0, 0).abs().max().item() or 1
    cells = [f'<rect width="{columns * side}" height="{rows * side}" fill="#8882"/>']
    for row, numbers in enumerate(matrix.tolist()):
        for column, number in enumerate(numbers):
            fill, strength = (_NEGATIVE if number < 0 else colour), abs(number) / largest
            if not math.isfinite(number):
                fill, strength = _NOT_FINITE, 1
            square = f"M{column * side} {row * side}h{side}v{side}h-{side}"
            cells.append(f'<path d="{square}" fill="{fill}{round(255 * strength):02x}"/>')
    return _svg("Heat map", columns * side, rows * side, cells)


def _histogram(finite: torch.Tensor, colour: str) -> str:
    if not finite.numel() or finite.min() == finite.max():
        return ""
    low, high = finite.min().item(), finite.max().item()
    # Halved, so that the width of the range cannot overflow.
    bins = ((finite / 2 - low / 2) / (high / 2 - low / 2) * _BINS).long().clamp(0, _BINS - 1)
    counts = bins.bincount(minlength=_BINS).tolist()
    width = _WIDTH // _BINS
    shapes = []
    for index, count in enumerate(counts):
        height = math.ceil(_HEIGHT * count / max(counts))
        shapes.append(
            f'<path d="M{index * width} {_HEIGHT}v-{height}h{width - 1}v{height}" fill="{colour}"/>'
        )
    for x, anchor, number in ((0, "start", low), (_WIDTH, "end", high)):
        place = f'x="{x}" y="{_HEIGHT + 12}" text-anchor="{anchor}"'
        shapes.append(f'<text {place} font-size="10" fill="currentColor">{number:.3g}</text>')
    return _svg("Histogram", _WIDTH, _HEIGHT + 14, shapes)


def _svg(name: str, width: int, height: int, shapes: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    return f'<svg class="nbkit-chart" role="img" aria-label="{name}" {size}>{"".join(shapes)}</svg>'
