"""Marks the lessons' exercises, on new random inputs each time. Reading on will spoil the answers."""

import contextlib
import functools
import io
import logging
import math
import random

import torch
import torch.nn.functional as F
from torch import nn

import nbkit


class NotTried(Exception):
    """The answer still has its `...`."""


class Wrong(Exception):
    """The answer is wrong, and the message is a hint."""


def exercise(judge):
    """Print the verdict and raise nothing. The student's recording and random streams are left alone."""

    @functools.wraps(judge)
    def check(*answer):
        python_stream = random.getstate()
        with nbkit.mode("off"), nbkit.workspace("check") as scratch, torch.random.fork_rng(devices=[]):
            random.seed()
            torch.manual_seed(random.getrandbits(32))
            try:
                judge(*answer)
                print("✓ Correct.")
            except NotTried:
                print("Not tried yet: replace each ... with your answer, and run this cell again.")
            except Wrong as hint:
                print(f"✗ Not yet. {hint}")
            except Exception as error:
                print(f"✗ Not yet. Your answer raised {type(error).__name__}:\n{error}")
            finally:
                scratch.reset()
                random.setstate(python_stream)

    return check


def tried(result):
    if result is ... or (isinstance(result, tuple) and any(item is ... for item in result)):
        raise NotTried
    need(result is not None, "Your function returned None. Is a `return` missing?")
    return result


def need(condition, hint):
    if not condition:
        raise Wrong(hint)


def close(got, wanted):
    try:
        got, wanted = (torch.as_tensor(item, dtype=torch.float64) for item in (got, wanted))
    except (TypeError, ValueError):
        return False
    return got.shape == wanted.shape and torch.allclose(got, wanted, rtol=1e-4, atol=1e-5)


def same(got, wanted, hint):
    need(isinstance(tried(got), torch.Tensor), f"That is a {type(got).__name__}, not a tensor. {hint}")
    need(got.shape == wanted.shape, f"The shape is {tuple(got.shape)}, not {tuple(wanted.shape)}. {hint}")
    need(close(got, wanted), f"The shape is right, but the numbers are not. {hint}")


@contextlib.contextmanager
def if_it_fails(hint):
    try:
        yield
    except (NotTried, Wrong):
        raise
    except Exception as error:
        headline = str(error).strip().partition("\n")[0]
        raise Wrong(f"{hint}\n{type(error).__name__}: {headline}") from None


def traced(function, example):
    tried(function(example.clone()))
    return nbkit.trace(function, example)


# Lesson 1


def _classifier():
    first, second, x = nn.Linear(64, 32, bias=False), nn.Linear(32, 10, bias=False), torch.randn(5, 64)

    def network(x):
        hidden = first(x).relu()
        scores = second(hidden)
        guess = scores.argmax(dim=1)
        return guess

    return nbkit.trace(network, x)


@exercise
def hidden_of(answer):
    graph, batch = _classifier(), torch.randn(7, 64)
    hint = 'Use `graph.run`: feed `batch` as "x", and fetch "hidden".'
    same(answer(graph, batch), graph.run({"x": batch}, "hidden"), hint)


@exercise
def ink(graph):
    if not graph.nodes:
        raise NotTried
    for rows in (3, 20):
        x = torch.rand(rows, 64)
        with if_it_fails('It needs a placeholder "x" with a word for its first size, and a variable `ink`.'):
            got = graph.run({"x": x}, "ink")
        same(got, x.sum(dim=1), "Add along each row: `sum` takes a `dim`.")


@exercise
def read_squares(answer):
    graph = _classifier()
    for count in (8, 30):
        rows = torch.randn(count, 64)
        with if_it_fails(f"Reshape to rows of 64, however many squares there are. This time: {count}."):
            got = answer(graph, rows.view(count, 8, 8))
        same(got, graph(rows), 'Feed one row for each square, and fetch "guess".')


# Lesson 2


@exercise
def roll(answer):
    graph, start = traced(answer, torch.tensor(0)), random.randint(10, 99)
    seen = {graph(torch.tensor(start)).item() - start for _ in range(300)}
    need(
        len(seen) > 1, "Every replay rolled the same number. Python's `random` runs once; torch's ops replay."
    )
    need(
        seen == {1, 2, 3, 4, 5, 6}, f"The replays added {min(seen)} to {max(seen)}. Torch leaves out `high`."
    )


@exercise
def shorten(answer):
    graph = traced(answer, torch.tensor([3.0, 4.0]))
    for length in (random.uniform(2, 9), random.uniform(0.1, 0.9)):
        unit = F.normalize(torch.randn(2), dim=0)
        with if_it_fails("Python still makes the choice, as `if` and `max` do. Let `torch.where` make it."):
            got = graph(unit * length)
        same(got, unit * min(length, 1), "Divide by the length only where it is more than 1.")


@exercise
def centre(answer):
    graph = traced(answer, torch.randn(3, 3))
    for rows in (3, 7):
        x = torch.randn(rows, 3)
        with if_it_fails("The graph fits only the example's number of rows. Use no loop, and read no size."):
            got = graph(x)
        same(
            got, x - x.mean(dim=1, keepdim=True), "The means of the rows must form a column, of shape (n, 1)."
        )


# Lesson 3


@exercise
def match(answer):
    x, patterns = torch.randn(6, 64).double(), torch.randn(10, 64).double()
    same(answer(x, patterns), x @ patterns.T, "Each pattern must become a column: transpose, don't reshape.")


@exercise
def when(answers):
    expected = {
        "x @ x": ("recording", "Can the shapes alone tell that it is wrong?"),
        "x[7]": ("recording", "This 7 is a Python number, and the shape is known."),
        "x[i]": ("replay", "When does anyone learn what is in `i`?"),
        "x / x": ("never", "Try `torch.zeros(1) / 0` in plain torch. Is that an error?"),
    }
    tried(tuple(answers.values()))
    for expression, (moment, hint) in expected.items():
        need(answers.get(expression) == moment, f"Look again at `{expression}`. {hint}")


@exercise
def entropy(answer):
    pixels = torch.rand(5, 64) * (torch.arange(64) % 3 > 0)
    shares = (pixels / pixels.sum(dim=1, keepdim=True)).requires_grad_()
    got = tried(answer(shares))
    need(
        torch.as_tensor(got).isfinite().all(),
        "There is still a NaN or an infinity. Keep zeros out of the log.",
    )
    same(got, torch.special.entr(shares).sum(dim=1), "Sum `-share * log(share)` along each row.")
    got.sum().backward()
    need(shares.grad.isfinite().all(), "The values are right, but the gradient is NaN. Act before the log.")


# Lesson 4


def _numbers(count):
    """Far enough from 0, from 1 and from each other that a missing factor shows."""
    return [2 * index + random.uniform(2, 3) for index in range(count)]


@exercise
def gradients(answer):
    y, b, x, w = _numbers(4)
    of_w, of_b = tried(answer(w, b, x, y))
    miss = w * x + b - y
    need(close(of_b, 2 * miss), "Start with `b`: the square passes back `2 * miss`, and a sum hands it on.")
    need(close(of_w, 2 * miss * x), "`b` is right. For `w`, a product multiplies by its other operand.")


@exercise
def two_roads(answer):
    a, b = _numbers(2)
    hint = "`a` reaches the product directly, and also through `s`. Add what comes back along each road."
    need(close(tried(answer(a, b)), 2 * a + b), hint)


@exercise
def learn(answer):
    y, x, start = _numbers(3)
    w, wanted = torch.tensor(start, requires_grad=True), start
    first = "`w` should move by `rate * w.grad`, against the gradient. Use `w -= ...`, in place."
    later = "The first step is right, but the next is not. What was still in `w.grad`?"
    for hint in (first, later, later):
        loss = answer(w, torch.tensor(x), torch.tensor(y), 0.005)
        if w.grad is None and w.item() == torch.tensor(start).item() and loss is not None:
            raise NotTried
        wanted -= 0.005 * 2 * (wanted * x - y) * x
        need(close(w.item(), wanted), hint)


# Lesson 5


def _training_step():
    with nbkit.mode("graph"):
        torch.manual_seed(random.getrandbits(32))
        model = nn.Sequential(nn.Linear(64, 32), nn.Dropout(0.5), nn.Linear(32, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        scores = model(nbkit.placeholder("x", ("batch", 64)))
        loss = F.cross_entropy(scores, nbkit.placeholder("y", ("batch",), torch.long))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return nbkit.get_graph()


def _batch(rows):
    return {"x": torch.randn(rows, 64), "y": torch.randint(10, (rows,))}


@exercise
def accuracy(answer):
    step, batch, right = _training_step(), _batch(200), random.randint(160, 190)
    before = step.for_eval().run(batch, "scores")
    batch["y"] = (before.argmax(dim=1) + (torch.arange(200) >= right)) % 10
    got = tried(answer(step, batch))
    need(close(step.for_eval().run(batch, "scores"), before), "You trained on the test! `step` runs whole.")
    need(close(got, right / 200), "Is dropout off? Then take the mean of `guess == label`, as floats.")


@exercise
def train_afresh(answer):
    step, batches = _training_step(), [_batch(20) for _ in range(4)]
    wanted = [step.run(batch, "loss").item() for batch in batches]
    got = [torch.as_tensor(loss).item() for loss in tried(answer(step, batches))]
    need(len(got) == len(wanted), "Return one loss for each batch.")
    need(
        close(got[0], wanted[0]), "The first loss is not that of a new model. Which graph makes the weights?"
    )
    need(
        close(got, wanted),
        "It starts right, but does not learn. Run startup once, and `step` for each batch.",
    )


# Lesson 6


@exercise
def count(answer):
    sizes = [random.randint(1, 3) for _ in range(12)]
    blocks = [nn.Sequential(nn.Tanh(), *(nn.ReLU() for _ in range(size))) for size in sizes]
    net = nn.Sequential(*blocks)
    graph = nbkit.trace(lambda x: net(x).relu(), torch.ones(2))
    root = next(node.module for node in graph.nodes if node.op == "tanh").removesuffix("0.0")
    with if_it_fails("Remember that a node outside every module has the `module` None."):
        inside = tried(answer(graph, "relu", f"{root}2"))
    need(inside == sizes[2], "Count the nodes with this op whose module is `path`, or lies inside it.")
    need(answer(graph, "tanh", f"{root}2.0") == 1, "The nodes of the module at `path` itself count too.")
    need(
        answer(graph, "relu", f"{root}1") == sizes[1],
        'Nearly. "h.10" starts with "h.1", but is not inside it.',
    )


@exercise
def attention_weights(answer):
    scores = torch.randn(6, 6)
    got = tried(answer(scores.clone()))
    need(
        close(got.triu(diagonal=1), torch.zeros(6, 6)),
        "The future has weight. Which score gives a share of 0?",
    )
    need(
        close(got.sum(dim=1), torch.ones(6)), "The rows don't add up to 1. Mask first, and take softmax last."
    )
    wanted = F.normalize(scores.exp().tril(), p=1, dim=1)
    same(got, wanted, "Take the softmax of the masked scores, along each row.")


@exercise
def weight_bytes(answer):
    for dtype in (torch.float32, torch.bfloat16):
        model = nn.Sequential(nn.Linear(8, width := random.randint(9, 99)), nn.Linear(width, 3)).to(dtype)
        got = tried(answer(nbkit.trace(model, torch.ones(2, 8, dtype=dtype))))
        hint = "Over the parameter nodes, add up the product of the shape times the dtype's `itemsize`."
        need(got == sum(weight.nbytes for weight in model.parameters()), f"Wrong for {dtype} weights. {hint}")


# Lesson 7


@exercise
def substitute(answer, record, replay):
    graph, x = record(lambda x: (x.sin() + 1).sin() * 2, torch.zeros(4)), torch.randn(4)
    changed = tried(answer(graph, torch.Tensor.sin, torch.Tensor.cos))
    need(hasattr(changed, "nodes"), "Return a whole graph: `replace(graph, nodes=...)`.")
    same(
        replay(changed, x),
        (x.cos() + 1).cos() * 2,
        "Change `func` in every node that has `old`, and no other.",
    )
    need(close(replay(graph, x), (x.sin() + 1).sin() * 2), "The old graph changed too. Build a new list.")


@exercise
def safe_prune(answer, record, replay):
    def program(x):
        x.exp()[:1].zero_()
        doubled = x * 2
        doubled[1:][:2].add_(x.cos()[:2])
        doubled.view(2, 2)
        total = doubled.sum()
        doubled.zero_()
        return total

    pruned, x = tried(answer(record(program, torch.zeros(4)))), torch.rand(4)
    with if_it_fails("A node that you keep needs its operands."):
        got = replay(pruned, x)
    need(close(got, program(x)), "A write through a view was lost. Compare `memory` with the needed values'.")
    kept = [node.func.__name__ for node in pruned.nodes]
    hint = "The result is right, but dead nodes remain. A write matters only if its memory is needed."
    need(not {"exp", "view", "zero_"} & set(kept), hint)


# Lesson 8


@exercise
def blur_twice(answer):
    graph, x = traced(answer, torch.randn(3, 8)).simplify(), torch.randn(3, 8)
    blur = (torch.eye(8) + torch.eye(8).roll(1, dims=0)) / 2
    same(graph(x), x @ blur @ blur, "It must equal `x @ blur @ blur`; `*` and `**` work entry by entry.")
    work = [node for node in graph.nodes if node.op not in ("input", "constant")]
    need(len(work) == 1, f"{len(work)} ops are left. Use brackets, so that one product does not involve `x`.")


@exercise
def break_even(answer):
    after, before, cost = _numbers(3)
    got, wanted = tried(answer(cost * 1000, before, after)), cost * 1000 / (before - after)
    need(abs(got - wanted) <= 1, "Each call saves `before - after`. How many savings add up to `cost`?")
    for slower in (before + 1, before):
        with if_it_fails("What if a call takes just as long as before?"):
            need(
                answer(cost, before, slower) == math.inf, "If the compiled call is no faster, it never pays."
            )


@exercise
def whole_flip(answer):
    class Flip(nn.Module):
        def forward(self, x):
            return answer(x)

    tried(answer(torch.ones(3)))
    # A failed export prints and logs its half-built graph, which would bury the hint.
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()), if_it_fails("Python still reads a value."):
            exported = torch.export.export(Flip(), (torch.ones(3),)).module()
    finally:
        logging.disable(logging.NOTSET)
    x = torch.tensor([5.0, -1.0, 2.0]) + torch.rand(3) / 2
    hint = "The sum decides for the whole tensor: `-x` if it is negative, and `x * 2` if not."
    same(exported(x), x * 2, hint)
    same(exported(-x), x, hint)
