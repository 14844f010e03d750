"""Where a number that Python read from a tensor can go.

`piece` turns one function or cell into a graph of points; `activations` lays the recorded stacks over
those; `objects` and `callees` say what the names stood for; and `follow` spreads each number along.
"""
