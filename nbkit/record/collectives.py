"""Recording the calls of `torch.distributed`. Each process records its own, and all replay together."""

from __future__ import annotations

from typing import Any

from nbkit import compat
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Node
from nbkit.graph.ops import Op
from nbkit.record.builder import NodeBuilder, Operands
from nbkit.record.sizes.symbols import with_numbers
from nbkit.source.stack import CodeSite


def record_collective(
    recorder: NodeBuilder, op: Op, func: Any, args: Any, kwargs: Any, site: CodeSite
) -> Any:
    __tracebackhide__ = True
    reason = _unrepeatable(op, op.bind(args, kwargs), site)
    if not recorder.runs and (reason or kwargs.get("async_op")):
        raise Refusal(
            f"Graph mode cannot put off `{op.name}` at {site.quote()}\n"
            "Python needs its result now. Record this part with `%immediate_on`, or use `%mode off`."
        )
    if reason:
        recorder.lose(site, reason)

    def run(node: Node, operands: Operands) -> Any:
        __tracebackhide__ = True
        node.sends = True
        real_args, options = with_numbers((args, kwargs))
        return func(*real_args, **options)

    # A replay has no Python to wait for it later, so it waits at once.
    waiting = {**kwargs, "async_op": False} if kwargs.get("async_op") else kwargs
    like = None if compat.namespace(func) else _no_result
    return recorder.compute(op, func, args, waiting, site, run=run, like=like)


def _unrepeatable(op: Op, given: dict[str, Any], site: CodeSite) -> str | None:
    if op.name in ("isend", "irecv"):
        return f"a replay cannot tell when to wait for `{op.name}`. Use `{op.name[1:]}`"
    if op.name == "recv" and given.get("src") is None and given.get("group_src") is None:
        return "Python is told who sent it, which can differ from run to run. Give `recv` a `src`"
    if any(frame.package.startswith("torch.distributed.fsdp") for frame in site.code_frames):
        return "FSDP moves parameters between storages, out of a recorder's sight"
    return None


def _no_result(*args: Any, **kwargs: Any) -> None:
    pass
