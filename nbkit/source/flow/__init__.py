"""Where a number that Python read from a tensor can go.

| Files | Job |
|---|---|
| `points`, `expressions`, `piece` | Turn one function or cell into a graph of points |
| `activations`, `calls` | Lay the recorded stacks over those graphs |
| `objects`, `callees`, `disk` | Say what the names stood for, and what a library's call does |
| `spread`, `entering`, `leaving`, `follow` | Spread each number along; each class builds on the one before |
| `checks` | Find the reads whose number is only compared with constants |
"""
