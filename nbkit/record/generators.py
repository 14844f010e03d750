"""Noticing that a `torch.Generator` was seeded. Its methods are C code that no mode or patch can see."""

from __future__ import annotations

import torch

from nbkit.graph import primitives
from nbkit.graph.node import Kind, Node
from nbkit.source import syntax
from nbkit.source.stack import CodeSite


class Generators:
    def __init__(self) -> None:
        # By id: each generator, and the state that the last recorded draw left it in.
        self._after: dict[int, tuple[torch.Generator, torch.Tensor]] = {}
        # In graph mode: the real state of each generator that is standing in a marked one.
        self._real: dict[int, torch.Tensor] = {}

    def before_draw(self, node: Node, site: CodeSite, runs: bool) -> Node | None:
        """A node that seeds, if the state is not the one that was left, and the running code seeds."""
        if (generator := _generator_of(node)) is None:
            return None
        setting, state = None, generator.get_state()
        last = self._after.get(id(generator))
        if last is None or not torch.equal(last[1], state):
            self._real.pop(id(generator), None)
            if syntax.seeds_a_generator(site.own):
                seed = generator.initial_seed()
                fresh = torch.equal(torch.Generator(generator.device).manual_seed(seed).get_state(), state)
                call = ("manual_seed", seed) if fresh else ("set_state", state)
                setting = Node(call[0], primitives.call_method, (generator, *call), {}, None, site)
                setting.kind, setting.random = Kind.SETTING, True
        if not runs:
            # Nothing is drawn, so move it by hand: else seeding again with the same number would not show.
            self._real.setdefault(id(generator), state)
            torch.rand(1, generator=generator, device=generator.device)
            self.after_draw(node)
        return setting

    def after_draw(self, node: Node) -> None:
        if (generator := _generator_of(node)) is not None:
            if len(self._after) > 64 and not self._real:
                self._after.clear()
            self._after[id(generator)] = (generator, generator.get_state())

    def put_back(self) -> None:
        for key, real in self._real.items():
            generator, marked = self._after[key]
            if torch.equal(generator.get_state(), marked):
                generator.set_state(real)
                self._after[key] = (generator, real)
        self._real.clear()


def _generator_of(node: Node) -> torch.Generator | None:
    """`torch.manual_seed` is patched, so the default generator matters only to code that names it."""
    by_name = isinstance(node.site, CodeSite) and node.site.names_default_generator
    return node.kwargs.get("generator") or (torch.default_generator if by_name else None)
