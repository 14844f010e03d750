"""Files are one more place in which a number can wait for the code that reads it back."""

from __future__ import annotations

import ast
import inspect
import pathlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from nbkit.source.files import CodeFrame
from nbkit.source.flow.activations import Activation


class Access(NamedTuple):
    # As much of the end of the file's name as the text gives.
    ending: str
    # The position of the cell, then the line in each function on the way to the call.
    moment: tuple[int, ...]

    def may_see(self, write: Access) -> bool:
        same = self.ending.endswith(write.ending) or write.ending.endswith(self.ending)
        return same and self.moment >= write.moment


def written_by(caller: Activation, call: ast.Call) -> Iterator[Access]:
    """The files that a call may write: one that it saves to, and those that it opens as its operands."""
    if _is_one_of(caller, call, torch.save):
        yield _access(caller, call, next(iter(call.args[1:]), None))
    elif _is_one_of(caller, call, np.save, np.savez, np.savez_compressed, np.savetxt):
        yield _access(caller, call, next(iter(call.args), None))
    for operand in (getattr(call.func, "value", None), *call.args, *(k.value for k in call.keywords)):
        yield from opened_by(caller, operand)


def opened_by(caller: Activation, node: ast.AST | None) -> Iterator[Access]:
    if isinstance(node, ast.Call) and _is_one_of(caller, node, open, pathlib.Path):
        yield _access(caller, node, next(iter(node.args), None))


def read_by(caller: Activation, call: ast.Call) -> Access | None:
    if _is_one_of(caller, call, open):
        modes = [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
        if any(isinstance(mode, ast.Constant) and not {"r", "+"} & set(str(mode.value)) for mode in modes):
            return None
    elif _is_one_of(caller, call, pathlib.Path.read_text, pathlib.Path.read_bytes):
        return _access(caller, call, None)
    elif not _is_one_of(caller, call, torch.load, np.load, np.loadtxt, np.genfromtxt):
        return None
    return _access(caller, call, next(iter(call.args), None))


def _is_one_of(caller: Activation, call: ast.Call, *functions: Callable[..., object]) -> bool:
    callee = caller.meaning(call.func)
    if callee is None:
        return False
    # IPython wraps `open`, and a recorder may be patching another just now.
    meant = inspect.unwrap(callee.get()) if callee.code else callee.get()
    return any(meant is function or meant is inspect.unwrap(function) for function in functions)


def _access(caller: Activation, call: ast.Call, path: ast.AST | None) -> Access:
    assert caller.piece is not None
    if isinstance(path, ast.Name) and len(sources := caller.piece.bindings.get(path.id, [])) == 1:
        path = sources[0]
    lines = [call.lineno]
    for activation in caller.outward():
        for _, where in activation.callers[:1]:
            lines.append(where.line if isinstance(where, CodeFrame) else getattr(where, "lineno", 0))
    while isinstance(path, ast.BinOp) and isinstance(path.op, (ast.Add, ast.Div)):
        path = path.right
    if isinstance(path, ast.JoinedStr) and path.values:
        path = path.values[-1]
    name = pathlib.PurePath(str(path.value)).name if isinstance(path, ast.Constant) else ""
    # Numpy adds these itself.
    return Access(name.removesuffix(".npy").removesuffix(".npz"), (caller.position, *lines[::-1]))
