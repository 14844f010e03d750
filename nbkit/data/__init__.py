"""The cached reader: read a slow source once, then batch it from disk.

A sample travels through `sources` (and `unbatch`), `samples`, `values`, `columns` and `store`;
`reader` is the front.
"""

from nbkit.data.reader import CachedReader

__all__ = ["CachedReader"]
