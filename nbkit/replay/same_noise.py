"""Making two programs draw the same noise, so that their values can be compared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nbkit.graph.node import Node
from nbkit.graph.ops import arguments, facts, with_arguments
from nbkit.graph.program import Program
from nbkit.observe.observer import Observer
from nbkit.replay import streams


class SameNoise(Observer):
    """Makes a program's nth dropout draw what the reference's nth drew, and the same for its other noise.

    The reference must have had its trial, since graph mode's nodes draw only then.
    """

    def __init__(self, reference: Program, program: Program) -> None:
        self.models: dict[Node, Node] = {}
        for select in (dropouts, _other_noise):
            self.models.update(zip(select(program), select(reference)))

    def wants(self, node: Node) -> bool:
        return node in self.models

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        for source, (model, state) in zip(streams.sources(node), self.models[node].draws or ()):
            if _device_type(source) == _device_type(model):
                streams.restore([(source, state)])


def is_dropout(node: Node) -> bool:
    """Whether it draws only in training. Attention and recurrent layers have dropout inside."""
    return streams.draws(node) and bool(facts(node).evaluation)


def dropouts(program: Program) -> list[Node]:
    return [node for node in program.shown if is_dropout(node)]


def rates(program: Program) -> list[str]:
    given = map(arguments, dropouts(program))
    return sorted(str(found.get("p", found.get("dropout", found.get("dropout_p")))) for found in given)


def without_dropout(program: Program) -> Program:
    off = {
        node: with_arguments(node, **facts(node).evaluation).copy(random=False) for node in dropouts(program)
    }
    return program.but(nodes=tuple(off.get(node, node) for node in program.nodes))


def _other_noise(program: Program) -> list[Node]:
    """What a model or a traced function draws is noise. What a cell draws is data, and stays as it was."""
    drawn = [node for node in program.shown if streams.draws(node) and not is_dropout(node)]
    return [node for node in drawn if node.scope is not None or program.signature is not None]


def _device_type(source: torch.Generator | torch.device) -> str:
    return (source.device if isinstance(source, torch.Generator) else source).type
