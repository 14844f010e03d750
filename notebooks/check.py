"""Marks the lessons' exercises, on new random inputs each time. Reading on will spoil the answers.

A hint names a cause only if the answer gave just what that slip gives. Otherwise it restates the task.
"""

import contextlib
import functools
import inspect
import io
import logging
import math
import random
import statistics

import torch
import torch.nn.functional as F
from torch import nn

import nbkit


class NotTried(Exception):
    """The answer still has its `...`."""


class Wrong(Exception):
    """The answer is wrong: a hint, what it gave, and what was wanted."""

    def __init__(self, hint, gave, wanted):
        gave = gave.replace("\n", "\n          ")
        super().__init__(f"{hint}\n  gave:   {gave}\n  wanted: {wanted}")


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
                # What the answer raises becomes a `Wrong` in `running`, so this one is the checker's.
                print("? The checker broke, so your answer may well be right. Compare it with the solution.")
                print(f"  {type(error).__name__}: {error}")
            finally:
                scratch.reset()
                random.setstate(python_stream)

    return check


def shown(thing):
    """In a few words: a tensor by its shape and its first numbers."""
    if isinstance(thing, torch.Tensor):
        if thing.numel() <= 4:
            return shown(thing.tolist())
        return f"shape {tuple(thing.shape)}, starting {shown(thing.flatten()[:4])}"
    if isinstance(thing, (list, tuple)):
        return f"[{', '.join(map(shown, thing[:6]))}{', ...' if len(thing) > 6 else ''}]"
    if isinstance(thing, float):
        return f"{thing:.5g}"
    return repr(thing) if isinstance(thing, (int, str, type(None))) else f"a {type(thing).__name__}"


def need(condition, hint, gave, wanted):
    if not condition:
        raise Wrong(hint, gave, wanted)


@contextlib.contextmanager
def running(hint, wanted):
    """Around the student's code, or a graph of it. Only an error from in here is the answer's."""
    try:
        yield
    except (NotTried, Wrong):
        raise
    except Exception as error:
        headline = "\n".join(str(error).strip().split("\n\n")[0].splitlines()[:2])
        raise Wrong(hint, f"{type(error).__name__}: {headline}", wanted) from None


def ask(answer, *arguments, hint="Your answer raised an error."):
    """What the student's function returns."""
    with running(hint, f"a result for {', '.join(map(brief, arguments)) or 'a call with no arguments'}"):
        result = answer(*arguments)
    if result is ... or (isinstance(result, tuple) and any(item is ... for item in result)):
        raise NotTried
    need(result is not None, "Is a `return` missing?", "None", "a result")
    return result


def brief(argument):
    is_array = isinstance(argument, torch.Tensor) and argument.ndim
    if isinstance(argument, list):
        return f"a list of {len(argument)}"
    return f"a tensor of shape {tuple(argument.shape)}" if is_array else shown(argument)


def as_numbers(thing):
    """A number, a tensor or a list of either, as one tensor. None for anything else."""
    if isinstance(thing, (list, tuple)):
        items = [as_numbers(item) for item in thing]
        is_even = all(item is not None and item.shape == items[0].shape for item in items)
        return torch.stack(items) if items and is_even else None
    try:
        return torch.as_tensor(thing, dtype=torch.float64).detach()
    except (TypeError, ValueError, RuntimeError):
        return None


def close(got, wanted):
    got, wanted = as_numbers(got), as_numbers(wanted)
    return got is not None and got.shape == wanted.shape and torch.allclose(got, wanted, rtol=1e-4, atol=1e-4)


def same(got, wanted, task, slips=None, given=None):
    """`slips` maps a hint to the result of the slip that it is for. `given` says what the inputs were."""
    if close(got, wanted):
        return
    hint = next((hint for hint, result in (slips or {}).items() if close(got, result)), task)
    gave, numbers, right = shown(got), as_numbers(got), as_numbers(wanted)
    if (
        numbers is not None
        and numbers.shape == right.shape
        and close(*(t.flatten()[:4] for t in (numbers, right)))
    ):
        # The first few numbers would look right, so show one that is not.
        where = (~torch.isclose(numbers, right, rtol=1e-4, atol=1e-4)).nonzero()[0].tolist()
        gave, expected = (f"{shown(t[tuple(where)])} at {where}" for t in (numbers, right))
    else:
        expected = shown(wanted)
    raise Wrong(hint, gave, f"{expected}, for {given}" if given else expected)


def tensor(got):
    need(isinstance(got, torch.Tensor), "The result must be a tensor.", shown(got), "a tensor")
    return got


def traced(answer, *examples):
    tensor(ask(answer, *(example.clone() for example in examples)))
    return nbkit.trace(answer, *examples)


def replayed(graph, x, hint):
    with running(hint, f"a replay that works for {shown(x)}"):
        return graph(x)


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
    slips = {'Those are the values for the recorded input: feed `batch` as "x".': graph.run({}, "hidden")}
    task = 'Use `graph.run`: feed `batch` as "x", and fetch "hidden".'
    same(ask(answer, graph, batch), graph.run({"x": batch}, "hidden"), task, slips)


@exercise
def ink(graph):
    if not graph.nodes:
        raise NotTried
    inputs = [
        f"{'a placeholder' if n.op == 'placeholder' else 'real data in'} `{n.name}`" for n in graph.inputs
    ]
    hint = 'Use no data: make `x` with `nbkit.placeholder("x", ...)`, and compute `ink` from that alone.'
    need(inputs == ["a placeholder `x`"], hint, " and ".join(inputs) or "no input", "a placeholder `x`")
    shape = graph.inputs[0].shape
    hint = "Any number of digits must fit: give the placeholder a word for its first size, and then 64."
    need(len(shape) == 2 and isinstance(shape[0], str) and shape[1] == 64, hint, str(shape), "('batch', 64)")
    for rows in (3, 20):
        x = torch.rand(rows, 64)
        with running("Put the result in the variable `ink`.", f"`ink` for {brief(x)}"):
            got = graph.run({"x": x}, "ink")
        same(got, x.sum(dim=1), "Add along each row: `sum` takes a `dim`.")


@exercise
def read_squares(answer):
    graph = _classifier()
    for count in (8, 30):
        rows = torch.randn(count, 64)
        got = ask(
            answer, graph, rows.view(count, 8, 8), hint="Make rows of 64, however many squares there are."
        )
        same(got, graph(rows), 'Feed one row for each square, and fetch "guess".')


# Lesson 2


@exercise
def roll(answer):
    graph, start = traced(answer, torch.tensor(0)), torch.tensor(random.randint(10, 99))
    rolls = [replayed(graph, start, "Draw with a torch op, and keep the draw a tensor.") for _ in range(300)]
    need(rolls[0].numel() == 1, "Roll one die: its shape is `()`.", shown(rolls[0]), "one number")
    seen = sorted({(roll - start).item() for roll in rolls})
    gave, wanted = f"{shown(seen)} in 300 replays", "each of 1 to 6"
    hint = "Every replay added the same number. Python's `random` runs once; torch's ops replay."
    need(len(seen) > 1, hint, gave, wanted)
    need(seen != [1, 2, 3, 4, 5], "No six came up. Torch leaves out `high`.", gave, wanted)
    need(seen == [1, 2, 3, 4, 5, 6], "Add a whole number from 1 to 6 to `x`.", gave, wanted)


@exercise
def shorten(answer):
    graph = traced(answer, torch.tensor([3.0, 4.0]))
    for length in (random.uniform(2, 9), random.uniform(0.1, 0.9)):
        unit = F.normalize(torch.randn(2), dim=0)
        hint = "Python still reads the length, as `if`, `max` and `.item()` do. Let `torch.where` choose."
        got = replayed(graph, unit * length, hint)
        task = "Divide by the length only where it is more than 1."
        same(got, unit * min(length, 1), task, given=f"a vector of length {length:.2f}")


@exercise
def rescale(answer):
    example, x, log = torch.tensor([1.0, 4.0]), torch.rand(2) + 5, []
    tensor(ask(answer, example.clone(), log))
    hint = "Append the peak to `log` as a plain number: `.item()` gives one."
    is_plain = all(isinstance(entry, float) for entry in log)
    need(is_plain and log == [4.0], hint, f"the log {log}", "the log [4.0], for x = [1, 4]")
    graph = nbkit.trace(lambda x: answer(x, []), example)
    got = replayed(graph, x, "The number that Python read comes back into an op. Divide by the tensor.")
    same(got, x / x.max(), "Divide `x` by its own peak.", given=f"x = {shown(x)}")


@exercise
def centre(answer):
    graph = traced(answer, torch.randn(3, 3))
    for rows in (3, 7):
        x = torch.randn(rows, 3)
        got = replayed(graph, x, "The graph fits only the example's 3 rows. Use no loop, and read no size.")
        slips = {"That subtracts the mean of each column. Use `dim=1`.": x - x.mean(dim=0)}
        if rows == 3:
            slips["The means of the rows must form a column, of shape (n, 1)."] = x - x.mean(dim=1)
        same(got, x - x.mean(dim=1, keepdim=True), "From each row, subtract its own mean.", slips)


# Lesson 3


@exercise
def match(answer):
    x, patterns = torch.rand(6, 64), torch.randn(10, 64)
    slips = {"Reshaping shuffles the pixels: transpose instead.": x @ patterns.reshape(64, 10)}
    task = "Multiply the two arguments, `x` and `patterns`, so that each pattern becomes a column."
    same(ask(answer, x, patterns), x @ patterns.T, task, slips)


@exercise
def when(answers):
    expected = {
        "x @ x": ("recording", "The shapes alone show that it is wrong."),
        "x[7]": ("recording", "This 7 is a Python number, and the shape is known."),
        "x[i]": ("replay", "Nobody knows what is in `i` until it is fed."),
        "x / x": ("never", "Try `torch.zeros(1) / 0` in plain torch. Is that an error?"),
    }
    if ... in answers.values():
        raise NotTried
    for expression, (moment, hint) in expected.items():
        got = answers.get(expression)
        need(got == moment, f"Look again at `{expression}`. {hint}", shown(got), shown(moment))


@exercise
def entropy(answer):
    pixels = torch.rand(5, 64) * (torch.arange(64) % 3 > 0)
    shares = (pixels / pixels.sum(dim=1, keepdim=True)).requires_grad_()
    got, wanted = tensor(ask(answer, shares)), torch.special.entr(shares).sum(dim=1)
    hint = "There is still a NaN or an infinity. Keep zeros out of the log."
    need(got.isfinite().all(), hint, shown(got), shown(wanted))
    same(got, wanted, "Sum `-share * log(share)` along each row.", {"The minus sign is missing.": -wanted})
    hint = "The values are right, but no gradient gets back to `shares`. Use only torch's ops."
    with running(hint, "a finite gradient"):
        (gradient,) = torch.autograd.grad(got.sum(), shares)
    hint = "The values are right, but the gradient is NaN. Act before the log."
    need(gradient.isfinite().all(), hint, f"a gradient of {shown(gradient)}", "a finite gradient")


# Lesson 4


def _numbers(count):
    """Far enough from 0, from 1 and from each other that a missing factor shows."""
    return [2 * index + random.randint(21, 29) / 10 for index in range(count)]


@exercise
def gradients(answer):
    y, b, x, w = _numbers(4)
    miss = w * x + b - y
    slips = {
        "`b` is right. For `w`, a product multiplies by its other operand.": (2 * miss * w, 2 * miss),
        "The square passes back `2 * miss`: the 2 is missing.": (miss * x, miss),
        "Those are the right numbers. Return that of `w` first.": (2 * miss, 2 * miss * x),
    }
    task = "The square passes back `2 * miss`. A sum hands that on, and a product multiplies it."
    same(ask(answer, w, b, x, y), (2 * miss * x, 2 * miss), task, slips, f"{w=:g}, {b=:g}, {x=:g}, {y=:g}")


@exercise
def two_roads(answer):
    a, b = _numbers(2)
    task = "`a` reaches the product directly, and also through `s`. Add what comes back along each road."
    same(ask(answer, a, b), 2 * a + b, task, given=f"{a=:g}, {b=:g}")


@exercise
def learn(answer):
    y, x, start = _numbers(3)
    w, rate, pile = torch.tensor(start, requires_grad=True), 0.005, 0.0
    for call in (1, 2, 3):
        before = w.item()
        ask(answer, w, torch.tensor(x), torch.tensor(y), rate)
        if w.grad is None and w.item() == before and _has_dots(answer):
            raise NotTried
        gradient = 2 * (before * x - y) * x
        pile += gradient
        slips = {
            "`w` did not move. `w = w - ...` makes a new tensor; `w -= ...` changes this one.": before,
            "`w` moved with the gradient, which is uphill. Move against it.": before + rate * gradient,
            "The first step is right, but the next is not. What was still in `w.grad`?": before - rate * pile,
        }
        task = "`w` should move by `rate * w.grad`, against the gradient."
        same(w.item(), before - rate * gradient, task, slips, f"`w` after call {call}, from {before:.5g}")


def _has_dots(answer):
    """Python compiles a bare `...` to nothing, so only the source shows that it is still there."""
    try:
        return any(line.split("#")[0].strip() == "..." for line in inspect.getsourcelines(answer)[0])
    except OSError:
        return False


# Lesson 5


def _training_step(dropout):
    with nbkit.mode("graph"):
        torch.manual_seed(random.getrandbits(32))
        model = nn.Sequential(nn.Linear(64, 32), nn.Dropout(dropout), nn.Linear(32, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        scores = model(nbkit.placeholder("x", ("batch", 64)))
        loss = F.cross_entropy(scores, nbkit.placeholder("y", ("batch",), torch.long))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return nbkit.get_graph()


def _batch(rows):
    return {"x": torch.randn(rows, 64), "y": torch.randint(10, (rows,))}


def _losses(step, batches):
    return torch.tensor([step.run(batch, "loss").item() for batch in batches])


@exercise
def accuracy(answer):
    step, batch, right = _training_step(dropout=0.5), _batch(200), random.randint(160, 190)
    before = step.for_eval().run(batch, "scores")
    batch["y"] = (before.argmax(dim=1) + (torch.arange(200) >= right)) % 10
    stream, share = torch.get_rng_state(), right / 200
    got = ask(answer, step, batch)
    hint = "You trained on the test! `step` runs whole, update and all."
    need(close(step.for_eval().run(batch, "scores"), before), hint, "other weights", "the weights unchanged")
    slips = {
        "That is how many it gets right. Divide by how many there are.": right,
        "That is a percentage. Give a share, from 0 to 1.": 100 * share,
        "That is the share that it gets wrong.": 1 - share,
    }
    task = "Take the mean of `guess == label`, as floats."
    if not torch.equal(torch.get_rng_state(), stream):
        task, slips = "Your answer drew random numbers, so dropout is still on.", {}
    if not close(got, round(share, 2)):
        same(got, share, task, slips, f"{right} right out of 200")


def _rounded_like(got, wanted):
    """The lesson itself rounds its losses, so an answer may."""
    return next((r for places in (1, 2, 3) if close(got, r := wanted.round(decimals=places))), wanted)


@exercise
def train_afresh(answer):
    step, batches = _training_step(dropout=0.0), [_batch(20), _batch(20)] * 2
    wanted, trained = _losses(step, batches), _losses(step, batches)
    step.startup.run()
    unmoved = _losses(step.for_eval(), batches)
    _losses(step, batches)
    got = ask(answer, step, batches)
    slips = {
        "These losses go on from the trained model. Which graph makes new weights?": trained,
        "It starts right, but does not learn. Run startup once, and `step` for each batch.": unmoved,
    }
    slips = {hint: _rounded_like(got, losses) for hint, losses in slips.items()}
    same(got, _rounded_like(got, wanted), "Start afresh, and return one loss for each batch.", slips)


@exercise
def epoch_losses(answer):
    step, batches = _training_step(dropout=0.0), [_batch(20) for _ in range(4)]
    losses = _losses(step, batches * 3)
    step.startup.run()
    slips = {
        "That is one loss for each step. Take the mean of each epoch's.": losses,
        "Each row of the view must be one epoch, so `epochs` is its first size.": losses.view(4, 3).mean(
            dim=0
        ),
    }
    task = "Fit once, and take the mean of the losses of each epoch."
    same(ask(answer, step, batches, 3), losses.view(3, 4).mean(dim=1), task, slips, "3 epochs of 4 batches")


# Lesson 6


@exercise
def count(answer):
    sizes = [random.randint(1, 3) for _ in range(12)]
    net = nn.Sequential(*(nn.Sequential(nn.Tanh(), *(nn.ReLU() for _ in range(size))) for size in sizes))
    graph = nbkit.trace(lambda x: net(x).relu(), torch.ones(2))
    root = next(node.module for node in graph.nodes if node.op == "tanh").removesuffix("0.0")
    task = "Count the nodes with this op whose module is `path`, or lies inside it."
    for op, path, wanted, slips in [
        ("relu", "2", sizes[2], {}),
        ("tanh", "2.0", 1, {"The nodes of the module at `path` itself count too.": 0}),
        (
            "relu",
            "1",
            sizes[1],
            {'"h.10" starts with "h.1", but is not inside it.': sizes[1] + sum(sizes[10:])},
        ),
    ]:
        got = ask(answer, graph, op, root + path, hint="Your answer raised an error. `module` can be None.")
        same(got, wanted, task, slips, f"{op!r} in {root + path!r}")


@exercise
def attention_weights(answer):
    scores = torch.randn(6, 6)
    slips = {
        "The future has weight: a score of 0 is not a share of 0. Which score is?": scores.tril().softmax(
            dim=1
        ),
        "The rows don't add up to 1. Mask first, and take softmax last.": scores.softmax(dim=1).tril(),
    }
    task = "Mask the future, and then take the softmax along each row."
    same(ask(answer, scores.clone()), F.normalize(scores.exp().tril(), p=1, dim=1), task, slips)


@exercise
def transplant(answer):
    embed, mlp, head = nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50)
    net = nn.ModuleDict({"embed": embed, "mlp": mlp, "head": head})

    def model(ids):
        hidden = net.embed(ids)
        logits = net.head(hidden + net.mlp(hidden))
        return logits

    example, donor, host = torch.randperm(50)[:12].view(3, 1, 4)
    graph = nbkit.trace(model, example)
    address = next(node.module for node in graph.nodes if node.op == "linear")

    def patched(donor, host):
        return head(embed(host) + mlp(embed(donor)))

    slips = {
        "Those are the host's own logits. Feed the donor's value at `address` too.": model(host),
        "Those are the donor's own logits. The second run is on `host`.": model(donor),
        "Donor and host have changed places.": patched(host, donor),
        'The second run used the recorded text. Feed `host` as "ids".': patched(donor, example),
    }
    task = 'Fetch `address` from a run on `donor`. Feed it to a run on `host`, and fetch "logits".'
    same(ask(answer, graph, address, donor, host), patched(donor, host), task, slips)


@exercise
def weight_bytes(answer):
    for dtype in (torch.float32, torch.bfloat16):
        model = nn.Sequential(nn.Linear(8, width := random.randint(9, 30)), nn.Linear(width, 3)).to(dtype)
        got = ask(answer, nbkit.trace(model, torch.ones(2, 8, dtype=dtype)))
        numbers = sum(weight.numel() for weight in model.parameters())
        slips = {
            "That is how many numbers there are. Each takes `itemsize` bytes.": numbers,
            "Not every number takes 4 bytes. Ask the dtype for its `itemsize`.": 4 * numbers,
        }
        task = "Over the parameter nodes, add up the product of the shape times the dtype's `itemsize`."
        same(got, numbers * dtype.itemsize, task, slips, f"{numbers} numbers of {dtype}")


# Lesson 7


def _result_of(changed, replay, x):
    need(hasattr(changed, "nodes"), "Return `replace(graph, nodes=...)`.", shown(changed), "a Graph")
    with running("Your graph does not replay. A node needs its operands to be made first.", "a replay"):
        return replay(changed, x)


@exercise
def substitute(answer, record, replay):
    graph, x = record(lambda x: (x.sin() + 1).sin() * 2, torch.zeros(4)), torch.randn(4)
    got = _result_of(ask(answer, graph, torch.Tensor.sin, torch.Tensor.cos), replay, x)
    task = "Change `func` in every node that has `old`, and in no other."
    same(got, (x.cos() + 1).cos() * 2, task, given="`(x.sin() + 1).sin() * 2` with cos in place of sin")
    task = "The old graph changed too. Build a new list."
    same(_result_of(graph, replay, x), (x.sin() + 1).sin() * 2, task, given="the old graph")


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

    pruned, x = ask(answer, record(program, torch.zeros(4))), torch.rand(4)
    slips = {"A write through a view was lost. Compare `memory` with the needed values'.": 2 * x.sum()}
    same(_result_of(pruned, replay, x), program(x), "Pruning must not change the result.", slips)
    dead = [name for node in pruned.nodes if (name := node.func.__name__) in ("exp", "view", "zero_")]
    hint = "The result is right, but dead nodes remain. A write matters only if its memory is needed."
    need(not dead, hint, f"a graph that still has {', '.join(dead)}", "none of these")


# Lesson 8


@exercise
def blur_twice(answer):
    graph, x = traced(answer, torch.randn(3, 8)).simplify(), torch.randn(3, 8)
    blur = (torch.eye(8) + torch.eye(8).roll(1, dims=0)) / 2
    slips = {"`*` and `**` work entry by entry. The matrix product is `@`.": x @ blur**2}
    got = replayed(graph, x, "Use only tensor ops, and read no value.")
    same(got, x @ blur @ blur, "It must equal `x @ blur @ blur`.", slips)
    work = [node.op for node in graph.nodes if node.op not in ("input", "constant")]
    hint = "Use brackets, so that one product does not involve `x`."
    need(len(work) == 1, hint, f"{len(work)} ops after `simplify()`: {', '.join(work)}", "one matmul")


@exercise
def break_even(answer):
    after, before, cost = _numbers(3)
    cost *= 1000
    got, calls = ask(answer, cost, before, after), cost / (before - after)
    if not any(close(got, whole) for whole in (math.floor(calls), math.ceil(calls), math.floor(calls) + 1)):
        task = "Each call saves `before - after`. How many savings add up to `cost`?"
        same(got, calls, task, given=f"{cost=:g}, {before=:g}, {after=:g}")
    for after in (before + 1, before):
        hint = "If the compiled call is no faster, it never pays."
        got = ask(answer, cost, before, after, hint=hint)
        same(got, math.inf, hint, given=f"{before=:g}, {after=:g}")


@exercise
def whole_flip(answer):
    class Flip(nn.Module):
        def forward(self, x):
            return answer(x)

    tensor(ask(answer, torch.ones(3)))
    # A failed export prints and logs its half-built graph, which would bury the hint.
    logging.disable(logging.ERROR)
    try:
        hint = "`torch.export` gave up. Python must not read a value, as `if` does."
        with contextlib.redirect_stderr(io.StringIO()), running(hint, "one whole graph"):
            exported = torch.export.export(Flip(), (torch.ones(3),)).module()
    finally:
        logging.disable(logging.NOTSET)
    x = torch.tensor([5.0, -1.0, 2.0]) + torch.rand(3) / 2
    task = "The sum decides for the whole tensor: `-x` if it is negative, and `x * 2` if not."
    same(exported(x), x * 2, task, given=f"x = {shown(x)}")
    same(exported(-x), x, task, given=f"x = {shown(-x)}")


# Lesson 9


@exercise
def new_head(answer):
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = ask(answer, model, classes := random.randint(3, 7))
    need(
        isinstance(optimizer, torch.optim.Optimizer),
        "Return the optimizer.",
        shown(optimizer),
        "an optimizer",
    )
    with running("The new layer takes the 32 numbers of the one before.", "scores"):
        scores = model(torch.ones(64))
    same(len(scores), classes, "Replace the last layer, so that there is one score for each class.")
    held = {weight for group in optimizer.param_groups for weight in group["params"]}
    missed = [name for name, weight in model.named_parameters() if weight not in held]
    hint = "Make the optimizer from all of the model's parameters, once the new layer is in place."
    need(not missed, hint, f"an optimizer without {', '.join(missed)}", "one with every parameter")


def _share_of_gradient(model):
    """The first layer's gradient over the last one's."""
    need(isinstance(model, nn.Module), "Return the model.", shown(model), "an `nn.Sequential`")
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    need(len(layers) == 9, "Use nine layers, each made anew.", f"{len(layers)} Linear layers", "9")
    with running("The model must turn 64 pixels into 10 scores.", "a gradient for every layer"):
        loss = F.cross_entropy(model(torch.rand(50, 64)), torch.randint(10, (50,)))
        first, last = torch.autograd.grad(loss, [layers[0].weight, layers[-1].weight])
    return (first.norm() / last.norm()).item()


@exercise
def deep_net(answer):
    models = [ask(answer) for _ in range(9)]
    share = statistics.median(map(_share_of_gradient, models))
    hint = "The gradient still fades. It takes both: `ReLU`, and larger weights at the start."
    need(share >= 0.1, hint, f"{share:.2g} of the last layer's gradient at the first", "0.1 or more")
    # Linear layers alone add up to one linear layer, which maps a midpoint to the midpoint.
    model, (a, b) = models[0], torch.randn(2, 5, 64)
    hint = "With nothing between them, nine layers can do no more than one."
    is_linear = close(model((a + b) / 2), (model(a) + model(b)) / 2)
    need(not is_linear, hint, "a linear model", "a `ReLU` after each hidden layer")


@exercise
def leaks(answer):
    layer, gru = nn.Linear(4, 4), nn.GRU(4, 4)
    for name, model, wanted, hint in [
        ("`Linear`", layer, False, "The changed sample's own output may change. Compare only the others."),
        ("softmax(dim=0)", lambda x: layer(x).softmax(dim=0), True, "Compare the outputs for two batches."),
        ("a GRU", lambda x: gru(x)[0], True, "Change the first sample, and compare all the others."),
    ]:
        x = torch.randn(6, 4)
        got = ask(answer, model, given := x.clone())
        same(given, x, "Your answer changed `x`. Work on `x.clone()`.", given="`x` after the call")
        same(got, wanted, hint, given=name)


# Lesson 10


@exercise
def row_products(answer):
    graph, (a, b) = traced(answer, *torch.randn(2, 1000, 8)), torch.randn(2, 1000, 8)
    with running("Use only tensor ops, and read no value.", "a replay on other rows"):
        got = graph(a, b)
    same(got, (a * b).sum(dim=1), "Multiply the rows number by number, and add along each row.")
    peak = graph.cost().peak_bytes
    hint = "The result is right, but the table of every row against every row is still made."
    need(peak < 1e6, hint, f"a peak of {peak / 1e6:.1f} MB", "under 1 MB, for 1,000 rows of 8")


@exercise
def layer_norm(answer):
    # Rows with hardly any spread, where it shows whether and where 1e-5 is added.
    x = torch.randn(5, 8) * torch.tensor([1, 1, 1, 0.003, 0.003])[:, None]
    centred, variance = x - x.mean(dim=1, keepdim=True), x.var(dim=1, keepdim=True, correction=0)
    slips = {
        "That variance divides by n - 1. See `correction`.": centred / (variance * 8 / 7 + 1e-5).sqrt(),
        "The 1e-5 goes inside the square root.": centred / (variance.sqrt() + 1e-5),
        "The 1e-5 is missing.": centred / variance.sqrt(),
    }
    task = "Use each row's own mean and variance, with `keepdim=True`."
    same(ask(answer, x.clone()), F.layer_norm(x, (8,)), task, slips)


@exercise
def all_reduce(answer):
    for workers in (2, 3):
        gradients = torch.randn(workers, 2)
        mean = gradients.mean(dim=0)
        slips = {
            "That is the sum. Divide by the number of workers.": [mean * workers] * workers,
            "That is the mean. Return a list that has it once for each worker.": mean,
        }
        task = "Every worker ends up with the mean of all the gradients."
        same(ask(answer, list(gradients.clone())), [mean] * workers, task, slips, shown(list(gradients)))
