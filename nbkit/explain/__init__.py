"""Reports: why a node failed, where a NaN was born, and what looks like a mistake.

`answers` chooses what to tell. Then `failures/`, `nans/` or `findings/` walks a `History` and writes an
`Explanation`, which becomes the text and the picture of a `Report`.
"""
