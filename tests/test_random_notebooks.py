"""Random notebooks with reads, branches, loops, helpers, containers, logging, updates and re-run cells.

Set NBKIT_NOTEBOOKS to try more of them.
"""

import contextlib
import io
import os
import random
import re

import pytest
import torch
from torch.testing import assert_close

import nbkit
from nbkit.graph import excerpt

COUNT = int(os.environ.get("NBKIT_NOTEBOOKS", "30"))
FIRST = int(os.environ.get("NBKIT_FIRST", "0"))

# Upper-case words are variables, which a run renames. A and B are tensors, K and J numbers that tensor
# code may use, L and M numbers that are only logged, and T is a tensor that is assigned.
SETUP = """\
import math, torch
WEIGHT = torch.tensor([0.5, -1.0, 0.25], requires_grad=True)
OPT = torch.optim.SGD([WEIGHT], 0.1)
class METER:
    def __init__(self): self.LEVEL = 1.0
    def PUT(self, v): self.LEVEL = self.LEVEL / 2 + v
    def GET(self): return self.LEVEL
def SCALED(t, k): return t * k
def BOTH(t): return t.cos(), t.sum().item()
def PEAK(t): return t.max().item()
def KEEP(v): ITEMS.append(v)
def NOTE(v): NOTES.append(v)
def LAST(): return ITEMS[-1]
def BUMP(t): t.add_(1)
"""
START = """\
T0, T1, T2 = X * 1, X + 1, X.sin()
K0, K1, L0, L1, ITEMS, NOTES, TABLE = 1.0, 2.0, 0.0, 0.0, [1.0], [], {"k": 1.0, "l": 0.0}
SAME, GAUGE, DIAL = ITEMS, METER(), {"m": []}"""
COMPUTING = [
    "T = (A + B).tanh()",
    "T = A * K",
    "T = SCALED(A, J).sin()",
    "T = A * ITEMS[-1]",
    "T = A - LAST()",
    "T = A * TABLE['k']",
    "T = A + GAUGE.GET()",
    "T = A * len(SAME)",
    "T = A.contiguous()",
    "T = B",
    "A.mul_(-0.5)",
    "A[0] = K",
    "BUMP(A)",
    "T = (A * WEIGHT).detach()",
    "K = J / 2 + 1",
    "KEEP(K)",
]
LOGGING = [
    "L = A.sum().item()",
    "L += PEAK(A) * len(B)",
    "T, L = BOTH(A)",
    "NOTES.append(float(A[0]) + M)",
    "NOTE(A.tolist())",
    "TABLE['l'] = A.mean().item()",
    "DIAL['m'].append(L)",
    "print('%.2f' % L, f'{A.sum():.1f}', A.shape, NOTES[-1:], TABLE['l'])",
    "if A.sum().item() > M: L = M + 1; print('better')",
    "print(A.sum() / len(B))",
    "assert math.isfinite(A.sum().item())",
    "for L in map(PEAK, [A, B]): NOTES.append(L)",
    "setattr(GAUGE, 'seen', A.min().item())",
]
READING = [
    "K = A.sum().item()",
    "K = float(f'{A[0]:.1f}')",
    "K += PEAK(A)",
    "T, K = BOTH(A)",
    "KEEP(PEAK(A))",
    "SAME.append(float(A[1]))",
    "TABLE['k'] = A.min().item()",
    "GAUGE.PUT(A.mean().item())",
    "K = L",
    "K = sum(v for _, v in enumerate(A.tolist()))",
    "K = getattr(GAUGE, 'seen', 2.0)",
    "for _, K in TABLE.items(): pass",
    "T = A if B.sum() > 0 else B",
    "T = max(A, B, key=PEAK)",
    "T = [A, B][int(A[0] > 0)]",
]
UPDATE = "OPT.zero_grad(); (A.clone() * WEIGHT).square().sum().backward(); OPT.step()"
BLOCKS = ["for _ in range(2):", "if len(ITEMS) > 0:"]
READING_BLOCKS = [
    "if A.sum() > 0:",
    "if K > 1:",
    "if A.sum().item() > 0.5:",
    "if not PEAK(A) > 1:",
    "for _ in range(1 + (A[0] > 0).item()):",
]
PLAIN_NAMES = """x t0 t1 t2 k0 k1 l0 l1 items notes table same gauge
    dial weight opt Meter level put get scaled both peak keep note last bump"""
# Each of these once told the recorder that a line was only logging.
MISLEADING_NAMES = """x ax fig plt lr step loss acc history log info axs sns
    axes bar hist Plot total write show plot debug display append format title warn"""
VARIABLES = """X T0 T1 T2 K0 K1 L0 L1 ITEMS NOTES TABLE SAME GAUGE
    DIAL WEIGHT OPT METER LEVEL PUT GET SCALED BOTH PEAK KEEP NOTE LAST BUMP"""


def block(chance, reads, updates, depth=0, in_loop=False):
    lines = []
    for _ in range(chance.randint(1, 2 if depth else 4)):
        if depth < 2 and chance.random() < 0.2:
            head = chance.choice(BLOCKS + READING_BLOCKS * reads)
            inner = block(chance, reads, updates, depth + 1, in_loop or head.startswith("for"))
            lines += [filled(chance, head), *(f"    {line}" for line in inner)]
        else:
            jumps = ["if A.sum() < 0: break", "if K < 1: continue"] * (reads and in_loop)
            lines.append(
                filled(
                    chance,
                    chance.choice(COMPUTING + LOGGING + READING * reads + jumps + [UPDATE] * 3 * updates),
                )
            )
    return lines


def filled(chance, line):
    picks = {letter: f"T{chance.randrange(3)}" for letter in "ABT"}
    picks |= {letter: f"{kind}{chance.randrange(2)}" for letter, kind in zip("KJLM", "KKLL")}
    return re.sub(r"\b[ABTKJLM]\b", lambda found: picks[found[0]], line)


def notebook(seed):
    """The runs of cells as (id, text), and whether any number may come back."""
    chance = random.Random(seed)
    reads, updates = chance.random() < 0.7, chance.random() < 0.3
    runs = [(f"cell {i}", "\n".join(block(chance, reads, updates))) for i in range(chance.randint(1, 4))]
    # A run that is replaced no longer updates anything, so eager code could not judge that.
    if not updates and chance.random() < 0.4:
        runs.append(chance.choice(runs))
    return [("start", START), *runs], reads, updates


def spelled(text, names):
    spelling = dict(zip(VARIABLES.split(), names.split()))
    return re.sub(r"\b[A-Z]+\d?\b", lambda found: spelling.get(found[0], found[0]), text)


def eager(runs, x):
    variables = {"x": x.clone(), "__name__": "__main__"}
    for text in (SETUP, *(text for _, text in runs)):
        exec(spelled(text, PLAIN_NAMES), variables)
    return [variables[name] for name in ("t0", "t1", "t2", "weight")]


def verdicts(nb, runs, updates, names, inputs, wanted):
    """For the whole graph and each pruned one, and each input: whether the replay refused."""
    nb(spelled(SETUP, names) + f"x = torch.tensor({inputs[0].tolist()})\n%immediate_on --i-know --fresh")
    for cell, text in runs:
        nb(spelled(text, names), cell)
    nb("%mode off")
    targets, weight = spelled("T0 T1 T2", names).split(), nb[spelled("WEIGHT", names)]
    refused = []
    for position in (None, 0, 1, 2):
        graph = nbkit.get_graph(*([] if position is None else [targets[position]]))
        graph._program.lint()
        # A pruned graph leaves the updates out, so only its agreement with itself can be judged.
        for x, want in zip(inputs, wanted):
            with torch.no_grad():
                trained = weight.clone()
                if position is None:
                    weight.copy_(torch.tensor([0.5, -1.0, 0.25]))
            try:
                fetch = targets if position is None else [targets[position]]
                got = graph.run({"x": x.clone()} if any(n.name == "x" for n in graph.inputs) else {}, fetch)
            except nbkit.Refusal:
                refused.append(True)
            else:
                refused.append(False)
                if position is None:
                    assert_close([*got, weight.detach()], [*want[:3], want[3].detach()])
                elif not updates:
                    assert_close(got[0], want[position])
            with torch.no_grad():
                weight.copy_(trained)
    return refused


@pytest.mark.parametrize("first", range(FIRST, FIRST + COUNT, 10))
def test_replays_equal_eager_or_refuse(nb, monkeypatch, first):
    for seed in range(first, first + 10):
        runs, reads, updates = notebook(seed)
        torch.manual_seed(seed)
        inputs = list(torch.randn(3, 3))
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                wanted = [eager(runs, x) for x in inputs]
                refused = verdicts(nb, runs, updates, PLAIN_NAMES, inputs, wanted)
                # The second time, every cell counts as long, so that graphs are made from excerpts.
                with monkeypatch.context() as patch:
                    patch.setattr(excerpt, "ENDS", (1, 2))
                    patch.setattr(excerpt, "SHORT", 0)
                    again = verdicts(nb, runs, updates, MISLEADING_NAMES, inputs, wanted)
            assert refused == again, "a name or an excerpt decided"
            assert not refused[0], "the recorded input was refused"
            assert reads or not any(refused[: 3 if updates else None]), "it only logs"
        except Exception as error:
            error.add_note(f"seed {seed}:\n" + "\n".join(f"# {cell}\n{text}" for cell, text in runs[1:]))
            raise
