"""On a release of torch that nbkit was not tested with, a quick check that each patch is still reached.

What a missed patch should have recorded is simply absent, so no graph can tell whether it is affected.
Every replay then refuses. The transforms of `torch.func` need no check: the tracker notices their tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from nbkit.graph.node import Node
from nbkit.observe.trace import Failure
from nbkit.record.deferred.graph_mode import GraphMode
from nbkit.record.immediate import Immediate
from nbkit.record.recorder import Recorder
from nbkit.record.recording import Recording
from nbkit.replay import streams

TESTED = ("2.13", "2.14")


class _Probe(NamedTuple):
    what: str
    call: Callable[[], object]
    # Whether a node shows that the patch was reached.
    shows: Callable[[Node], bool]
    # Seeding would reach every device. Graph mode records it without doing it.
    runs: bool = True


class _Same(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()


# Looked up before any patch is in place, as a user's `ste = Ste.apply` can be.
_same = _Same.apply


def _probes() -> Iterator[_Probe]:
    def op(name: str) -> Callable[[Node], bool]:
        return lambda node: node.op == name

    def one() -> torch.Tensor:
        return torch.ones(1, device="cpu", dtype=torch.float32, requires_grad=True)

    def layer() -> nn.Module:
        return nn.PReLU(device="cpu", dtype=torch.float32)

    yield _Probe("a custom autograd Function", lambda: _Same.apply(one()), op("_Same.apply"))
    yield _Probe("a custom Function's `apply` kept in a variable", lambda: _same(one()), op("_Same.apply"))
    yield _Probe("`torch.nn.functional`", lambda: F.softmin(one(), 0), op("softmin"))
    yield _Probe("`torch.from_numpy`", lambda: torch.from_numpy(np.ones(1)), _is_constant)
    yield _Probe("`nn.Parameter`", lambda: nn.Parameter(one()), op("parameter"))
    yield _Probe("`Tensor.set_`", lambda: one().detach().set_(one().detach()), op("set_"))  # type: ignore
    yield _Probe("`trunc_normal_`", lambda: nn.init.trunc_normal_(one()), op("trunc_normal_"))
    yield _Probe("removing a hook", lambda: one().register_hook(abs).remove(), op("remove_hook"))
    yield _Probe("`torch.get_rng_state`", lambda: torch.get_rng_state(), op("get_rng_state"))
    yield _Probe("`torch.manual_seed`", lambda: torch.manual_seed(0), op("manual_seed"), runs=False)
    yield _Probe("calling a module", lambda: layer()(one()), lambda node: node.scope is not None)
    yield _Probe("`Module.eval`", lambda: layer().eval(), op("eval"))
    yield _Probe("`Module.to`", lambda: layer().double(), op("to"))
    yield _Probe("`Module.zero_grad`", lambda: layer().zero_grad(), op("zero_grad"))
    yield _Probe("a module's buffers", lambda: layer().register_buffer("b", one().detach()), op("buffer"))


def _is_constant(node: Node) -> bool:
    return node.live is not None and node.live.constant


def distrust() -> str | None:
    """Why no recording can be replayed on this torch, if that is so. The patches must be in place."""
    release = ".".join(torch.__version__.split(".")[:2])
    if release in TESTED or not (missed := missed_patches()):
        return None
    return (
        f"on torch {torch.__version__} nbkit cannot see {', '.join(missed)}, so any graph may lack a part. "
        f"Upgrade nbkit, or install torch {TESTED[-1]}"
    )


@functools.cache
def missed_patches() -> tuple[str, ...]:
    with streams.untouched([torch.default_generator]), torch.inference_mode(False):
        return tuple(probe.what for probe in _probes() if not _is_seen(probe))


def _is_seen(probe: _Probe) -> bool:
    recording = Recording(limit=1000, budget=1 << 20, reporter=_Silent())
    recorder: Recorder = Immediate(recording) if probe.runs else GraphMode(recording, lambda *unused: None)
    try:
        with recorder:
            probe.call()
    except Exception:
        return False
    return any(map(probe.shows, recording.nodes))


class _Silent:
    def failed(self, failure: Failure) -> None:
        pass

    def error_for(self, failure: Failure) -> Exception:
        return RuntimeError(failure.error)

    def forget(self, nodes: Collection[Node]) -> None:
        pass
