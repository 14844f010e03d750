"""Where two computations part.

`pairing` finds for each value of ours the value of theirs that it stands for. `departure` and
`gradients` look for the first one that does not agree, `reasons` says why, and `report` writes that down.
"Theirs" is the reference, `a`, and "ours" is `b`.
"""
