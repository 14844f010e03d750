"""A few kilobytes that stand for a tensor of any size, and tell how far it is from another.

The elements get random signs and are added up into buckets. That is linear, so the distance between
two fingerprints is that between their tensors, to about 2%, and every element has a part in it.
A tensor with no more elements than there are buckets is kept exactly.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

# A prime, so that the rows of a matrix do not fall into the same buckets.
_BUCKETS = 1021
_PIECE = 64 * _BUCKETS
# A mask's -1e9 would drown all else, so such elements are counted apart, with those that are not finite.
_HUGE = 1e8
# Beyond the logarithm of any float.
_INFINITY, _NAN = 1000.0, 2000.0


@functools.cache
def _signs() -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], _PIECE)


class _Buckets:
    def __init__(self, count: int) -> None:
        self.sums = np.zeros(min(count, _BUCKETS))
        self.squares = 0.0

    def add(self, piece: np.ndarray, index: int) -> None:
        signed = piece * _signs()[: len(piece)]
        self.squares += float(np.einsum("i,i", piece, piece))
        if len(self.sums) < _BUCKETS:
            self.sums += signed
            return
        if spare := -len(signed) % _BUCKETS:
            signed = np.append(signed, np.zeros(spare))
        # Turned a little further for each piece, since all have the same signs.
        self.sums += np.roll(signed.reshape(-1, _BUCKETS).sum(0), index)

    def error(self, other: _Buckets) -> float:
        difference, squares = self.sums - other.sums, max(self.squares, other.squares)
        return math.sqrt(difference @ difference / squares) if squares else 0.0


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """
    >>> x = torch.ones(300, 300)
    >>> fingerprint(x).error(fingerprint(x.flatten())), round(fingerprint(x).error(fingerprint(x * 0.9)), 1)
    (0.0, 0.1)
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    count: int
    # Whether it has several elements, all the same. Many unrelated tensors are all zeros or all ones.
    is_constant: bool
    is_finite: bool
    _ordinary: _Buckets
    _huge: _Buckets | None

    @property
    def norm(self) -> float:
        return math.sqrt(self._ordinary.squares)

    @property
    def key(self) -> float:
        """One number that is close for tensors that are close, to sort and search by."""
        return float(self._ordinary.sums.sum())

    def error(self, other: Fingerprint) -> float:
        """|a - b| / max(|a|, |b|), over the elements in order, whatever the shapes."""
        if self.count != other.count:
            return math.inf
        error = self._ordinary.error(other._ordinary)
        if self._huge is None or other._huge is None:
            return error if self._huge is other._huge else max(error, 1.0)
        return max(error, self._huge.error(other._huge))


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    dense = _dense(tensor.detach())
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)
    ordinary, huge = _Buckets(len(flat)), None
    low, high, is_finite = math.inf, -math.inf, True
    for index, start in enumerate(range(0, len(flat), _PIECE)):
        piece = flat[start : start + _PIECE].cpu().double().numpy(force=True)
        least, most = piece.min(), piece.max()
        low, high = min(low, least), max(high, most)
        if flat.is_floating_point() and not -_HUGE < least <= most < math.inf:
            is_finite = is_finite and bool(np.isfinite(piece).all())
            is_huge = ~((piece > -_HUGE) & (piece < math.inf))
            magnitudes = np.sign(piece) * np.log1p(np.abs(piece))
            codes = np.nan_to_num(magnitudes, nan=_NAN, posinf=_INFINITY, neginf=-_INFINITY)
            huge = huge or _Buckets(len(flat))
            huge.add(np.where(is_huge, codes, 0.0), index)
            piece = np.where(is_huge, 0.0, piece)
        ordinary.add(piece, index)
    is_constant = bool(len(flat) > 1 and low == high)
    return Fingerprint(tuple(dense.shape), dense.dtype, len(flat), is_constant, is_finite, ordinary, huge)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0.0)
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()
