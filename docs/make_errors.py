"""Write errors.md by running each example and its fix in IPython: `python docs/make_errors.py`."""

import contextlib
import io
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import nbkit

SETUP = """\
%load_ext nbkit
import numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
%immediate_on --i-know --fresh"""

INTRODUCTION = """\
# Errors and `%why`

A torch call that fails while nbkit records shows a report in place of the traceback. `%why` shows it again
with a picture. It also explains other exceptions, NaNs, missing gradients and
[mistakes that raise nothing](health.md). It works from the recording and never runs your code again.

| Ask | Get |
|---|---|
| `%why` | The last failure or the first harmful NaN, whichever is newer; otherwise the likely mistakes |
| `%why loss` | Where its NaN or infinity was born; or a likely mistake behind it; or where it came from |
| `%why w.grad` | Why that gradient is `None`, NaN or zero |
| `%why --full` | The same with library frames unfolded and nothing left out |
| `nbkit.why(target)` | The same from Python; `target` is an [address](addresses.md), a tensor, a graph or `None` |
| `report.node` | The blamed node, or `None` if nothing is wrong |
| `report.save(path)` | The full report and a listing of up to 3,000 nodes; text, or a page for `.html` |

A report has at most 30 lines and quotes at most six lines of source. The exception keeps torch's
type and message, and in a script the report follows the traceback. A failure in a replay is a
`NodeError`. `%tb` shows the report again, and `%debug` opens at the failing call.

## Which failure

| Case | `%why` |
|---|---|
| An `assert`, a loader or a library's own check raised | Explains it; the cell shows its usual traceback |
| The code caught the exception | Ignores it |
| The cell has run again, or a later one has assigned its variable | Takes the failure as over |
| Several cells still fail | Explains the last, and lists the others |
| More than four cells have run since | Looks for something newer first, and then tells it as old |
| The code behind the report has since been edited | Says that it is out of date, and which cell to run again |

## Handing a failure to someone else

Save the graph with `nbkit.get_graph().save("failing.nbkit")`. On the other side,
`nbkit.why(nbkit.load("failing.nbkit"))` gives the same report, with your source lines, and `run()` fails at
the same node. A NaN is found again by a trial. An exception that no torch call or layer raised is not saved.

## Limits

- Outside a notebook, only a torch op, a torch layer's own check or a backward pass gets a report.
- A cause outside torch, such as `classes = 2` or a `DataLoader`, is found by searching the notebook's
  cells for the variable's last assignment. In a script the trail ends where the tensor is first used.
- A NaN that the code goes on to remove, with `nan_to_num` or `torch.where`, is not reported unless
  you name it. Nor is a mask of `-inf`, or an overflow that a `GradScaler` skips.
- A result over 64 KiB is not kept, so a report on it can lack the operand values. Past
  `workspace().limit` nodes, the first NaN keeps its line and operands but loses the lines behind them.
- A replay looks for NaNs only in its last result and its gradients. If the graph calls one of your
  hooks or custom functions, it says that there was a NaN, but not where.

## Gallery

Each example runs as `In[2]`, after `%immediate_on`. `python docs/make_errors.py` writes this page by
running the examples, and checks that each fix leaves nothing to report.
"""


class Example(NamedTuple):
    title: str
    code: str
    # The fix: this text becomes that.
    old: str
    new: str
    target: str | None = None


EXAMPLES = [
    Example(
        "A layer built for another size",
        """
        net = nn.Sequential(
            nn.Conv2d(3, 8, 5),
            nn.Flatten(),
            nn.Linear(8 * 16 * 16, 10),
        )
        photos = torch.rand(4, 3, 16, 16)
        scores = net(photos)
        """,
        "8 * 16 * 16",
        "8 * 12 * 12",
    ),
    Example(
        "A reduction that lost a dimension",
        """
        def normalise(counts):
            totals = counts.sum(dim=1)
            return counts / totals

        shares = normalise(torch.ones(4, 3))
        """,
        "sum(dim=1)",
        "sum(dim=1, keepdim=True)",
    ),
    Example(
        "float64 from NumPy",
        """
        heights = torch.tensor(np.array([[1.6], [1.8]]))
        in_cm = heights * 100
        line = nn.Linear(1, 1)
        weights = line(in_cm)
        """,
        "[1.8]]))",
        "[1.8]])).float()",
    ),
    Example(
        "Labels that start at 1",
        """
        grades = 3
        grader = nn.Linear(5, grades)
        marks = torch.tensor([1, 3, 2])
        loss = F.cross_entropy(grader(torch.rand(3, 5)), marks)
        """,
        "marks)",
        "marks - 1)",
    ),
    Example(
        "A replay with another shape",
        """
        keys = torch.rand(4, 5)
        query = torch.rand(2, 4)
        scores = query @ keys
        %replay scores query=torch.rand(2, 3)
        """,
        "torch.rand(2, 3)",
        "torch.rand(7, 4)",
    ),
    Example(
        "A loss that left autograd",
        """
        w = torch.ones(3, requires_grad=True)
        terms = [w[i] ** 2 for i in range(3)]
        total = torch.tensor(terms).sum()
        total.backward()
        """,
        "torch.tensor(terms)",
        "torch.stack(terms)",
    ),
    Example(
        "A saved tensor changed in place",
        """
        w = torch.ones(3, requires_grad=True)
        odds = w.exp()
        odds /= 2
        odds.sum().backward()
        """,
        "odds /= 2",
        "odds = odds / 2",
    ),
    Example(
        "A value that carries a freed graph",
        """
        w = torch.ones(3, requires_grad=True)
        memory = torch.zeros(3)
        for step in range(2):
            memory = torch.tanh(w * memory + 1)
            memory.sum().backward()
        """,
        "w * memory",
        "w * memory.detach()",
    ),
    Example(
        "0 / 0",
        """
        table = torch.tensor([[1.0, 7.0], [3.0, 7.0]])
        spread = table.std(dim=0)
        standard = (table - table.mean(dim=0)) / spread
        loss = standard.square().mean()
        """,
        "/ spread",
        "/ spread.clamp(min=1e-8)",
        "loss",
    ),
    Example(
        "A row with everything masked",
        """
        future = torch.ones(3, 3).triu().bool()
        scores = torch.zeros(3, 3).masked_fill(future, -torch.inf)
        attention = scores.softmax(dim=-1)
        """,
        "triu()",
        "triu(1)",
    ),
    Example(
        "A NaN that is only in the gradient",
        """
        w = torch.tensor([0.0, 4.0], requires_grad=True)
        safe = torch.where(w > 0, w.log(), 0.0)
        safe.sum().backward()
        """,
        "w.log()",
        "w.clamp(min=1e-8).log()",
        "w.grad",
    ),
    Example(
        "Training that diverges",
        """
        w = torch.ones(1, requires_grad=True)
        opt = torch.optim.SGD([w], lr=5.0)
        for step in range(50):
            loss = (10 * w).square().sum()
            opt.zero_grad()
            loss.backward()
            opt.step()
        """,
        "lr=5.0",
        "lr=0.001",
        "loss",
    ),
    Example(
        "A gradient that is None",
        """
        w = torch.ones(3, requires_grad=True) * 0.1
        w.square().sum().backward()
        """,
        "torch.ones(3, requires_grad=True) * 0.1",
        "(torch.ones(3) * 0.1).requires_grad_()",
        "w.grad",
    ),
    Example(
        "A column against a vector",
        """
        regress = nn.Linear(2, 1)
        prices = torch.rand(6)
        loss = (regress(torch.rand(6, 2)) - prices).abs().mean()
        """,
        "- prices",
        "- prices.unsqueeze(-1)",
    ),
    Example(
        "Sigmoid applied twice",
        """
        judge = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
        verdicts = judge(torch.rand(6, 2))
        loss = F.binary_cross_entropy_with_logits(verdicts, torch.ones(6, 1))
        """,
        "nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())",
        "nn.Linear(2, 1)",
    ),
    Example(
        "Gradients that pile up",
        """
        net = nn.Linear(2, 1)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(3):
            net(torch.rand(6, 2)).square().mean().backward()
            opt.step()
        """,
        "opt.step()",
        "opt.step(); opt.zero_grad()",
    ),
    Example(
        "A layer that is never trained",
        """
        body = nn.Linear(2, 4)
        head = nn.Linear(4, 1)
        opt = torch.optim.SGD(body.parameters(), lr=0.1)
        head(body(torch.rand(6, 2))).square().mean().backward()
        opt.step()
        """,
        "body.parameters()",
        "[*body.parameters(), *head.parameters()]",
    ),
    Example(
        "A forgotten `batch_first`",
        """
        rnn, head = nn.LSTM(1, 8), nn.Linear(8, 1)
        series = torch.randn(16, 5, 1)
        states, _ = rnn(series)
        loss = F.mse_loss(head(states[:, -1]), series.sum(dim=1))
        """,
        "nn.LSTM(1, 8)",
        "nn.LSTM(1, 8, batch_first=True)",
    ),
    Example(
        "A mask that hides nothing",
        """
        words = torch.randn(2, 5, 4)
        past = torch.ones(5, 5).tril()
        mixed = F.scaled_dot_product_attention(words, words, words, attn_mask=past)
        """,
        "attn_mask=past",
        "attn_mask=past == 1",
    ),
    Example(
        "An evaluation in training mode",
        """
        net = nn.Sequential(nn.Dropout(), nn.Linear(2, 1))
        x, y = torch.rand(8, 2), torch.rand(8, 1)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        F.mse_loss(net(x), y).backward()
        opt.step()
        with torch.no_grad():
            error = F.mse_loss(net(x), y)
        """,
        "with torch",
        "net.eval()\nwith torch",
    ),
]


def ask(code: str, target: str | None) -> nbkit.Report:
    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            shell.run_cell(SETUP, store_history=True).raise_error()
            succeeded = shell.run_cell(code, store_history=True).success
        report = nbkit.why(target)
        assert succeeded or report.node is not None, f"this fails with no report:\n{code}"
        return report
    finally:
        nbkit.unload_ipython_extension(shell)
        InteractiveShell.clear_instance()


def section(example: Example) -> str:
    code = textwrap.dedent(example.code).strip()
    report = ask(code, example.target)
    assert report.node is not None, f"nothing is reported for: {example.title}"
    fixed = code.replace(example.old, example.new)
    assert ask(fixed, example.target).node is None, f"the fix does not work: {example.title}"
    changed = [line.strip() for line in fixed.splitlines() if line not in code.splitlines()]
    question = "" if "\ntorch said: " in str(report) else f"\n%why {example.target or ''}".rstrip()
    return (
        f"### {example.title}\n\n```python\n{code}{question}\n```\n\n```text\n{report}\n```\n\n"
        f"Fixed: `{changed[0]}`\n"
    )


def page() -> str:
    return "\n".join([INTRODUCTION, *map(section, EXAMPLES)])


if __name__ == "__main__":
    Path(__file__).with_name("errors.md").write_text(page(), encoding="utf-8")
