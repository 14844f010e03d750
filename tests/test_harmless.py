"""Left on, recording does no harm: under interrupts, beside threads and other libraries, and to warnings."""

import contextlib
import gc
import inspect
import linecache
import random
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nbkit


def ops():
    return [node.op for node in nbkit.get_graph().nodes if node.op not in ("input", "parameter")]


def torch_as_it_is():
    """Every function of every module and class of torch, so that a new patch cannot be missed."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in ("torch", "warnings")]
    owners = [sys.modules[name] for name in names]
    owners += [
        item for owner in list(owners) for item in vars(owner).values() if type(item) in KINDS_OF_CLASS
    ]
    found = {
        (id(owner), name): item
        for owner in dict.fromkeys(owners)
        for name, item in vars(owner).items()
        if callable(item) or type(item) in (property, classmethod) or name == "_stance"
    }
    return found, gc.get_threshold(), torch._C._len_torch_function_stack()


KINDS_OF_CLASS = {type, type(torch.Tensor), type(nn.Parameter), type(torch.autograd.Function)}
KINDS_OF_CLASS |= {type(torch.autograd.Variable), type(torch.ScriptFunction)}


def changes_since(before):
    found, *settings = torch_as_it_is()
    owners = {owner for owner, _ in before[0]}
    keys = [key for key in found.keys() | before[0].keys() if key[0] in owners]
    changed = {key[1] for key in keys if found.get(key) is not before[0].get(key)}
    return changed | ({"settings"} if settings != list(before[1:]) else set())


@pytest.fixture
def before():
    with nbkit.mode("graph"):
        torch.optim.SGD(nn.Linear(1, 1).parameters())
    nbkit.workspace().reset()
    return torch_as_it_is()


def on_a_thread(job):
    results = []
    thread = threading.Thread(target=lambda: results.append(job()))
    thread.start()
    thread.join()
    return results[0]


def test_no_patch_is_left_in_mode_off_or_between_cells(nb, before):
    nb["changes"] = lambda: changes_since(before)
    patched = nb("%immediate_on\nchanges()")
    assert {"__call__", "handle_torch_function", "vmap_impl", "apply", "settings"} <= patched
    assert not changes_since(before)
    for ending in ("%mode off", "%immediate_off\n%reload_ext nbkit", "%immediate_on\n%unload_ext nbkit"):
        assert not nb(f"{ending}\nchanges()")


@contextlib.contextmanager
def interrupt_at(count):
    """Raise KeyboardInterrupt before that many lines have run. Gives the list of lines that ran."""
    lines = []

    def trace(frame, event, arg):
        if "nbkit" not in frame.f_globals.get("__name__", "").split("."):
            return None
        # A tracer is also called between a block and its `__exit__`, where Python handles no signal.
        if (
            event == "line"
            and linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()[:5] == "with "
        ):
            return trace
        lines.append(frame.f_lineno)
        if len(lines) == count:
            raise KeyboardInterrupt
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield lines
    finally:
        sys.settrace(outer)


@contextlib.contextmanager
def interrupt_after(count):
    """Raise KeyboardInterrupt where Python can: as a function begins, or a compiled one returns."""
    events = []

    def profile(frame, event, arg):
        # Closing a generator counts as a call, in which an exception would be ignored.
        begins = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (begins or event == "c_return") and frame.f_globals.get("__name__", "").startswith("nbkit."):
            events.append(event)
            if len(events) == count:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield events
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("to", ["off", "immediate", "graph"])
def test_an_interrupted_switch_of_modes_happens_whole_or_not_at_all(mode, to, before):
    start = "off" if mode == to else mode
    plain_call = nn.Module.__call__
    nbkit.set_mode(start)
    with interrupt_at(None) as lines:
        nbkit.set_mode(to)
    for count in random.Random(0).sample(range(1, len(lines)), 60):
        nbkit.set_mode(start)
        with interrupt_at(count):
            nbkit.set_mode(to)
        on = nbkit.get_mode() != "off"
        assert (torch._C._len_torch_function_stack(), nn.Module.__call__ is not plain_call) == (on, on)
    nbkit.set_mode("off")
    assert not changes_since(before)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loop_that_catches_an_interrupt_goes_on_being_recorded(by_hand):
    net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(3, 1))
    optimizer, data = torch.optim.SGD(net.parameters()), torch.randn(1, 4, 3)

    def train():
        for x in torch.utils.data.DataLoader(data):
            optimizer.zero_grad()
            (net(x).sum() / x.shape[1]).backward()
            for p in net.parameters() if by_hand else ():
                p.data -= 0.01 * p.grad
            optimizer.step()

    with warnings.catch_warnings(action="error"), nbkit.mode("immediate"):
        for _ in range(3):
            with interrupt_after(None) as events:
                train()
        for count in random.Random(0).sample(range(1, len(events)), 100):
            with interrupt_after(count):
                train()
            assert torch._C._len_torch_function_stack() == 1 and torch._C._is_torch_function_mode_enabled(), (
                count
            )
        train()
        y = net[0](data)
    graph = nbkit.get_graph("y")
    assert graph.nodes[-1].scope.parent is None
    assert_close(graph.run(fetch="y"), y)


def test_another_librarys_patch_outlives_the_cell_and_can_be_removed_later(nb, before):
    nb("%immediate_on\nlayer, x, calls = nn.Tanh(), torch.ones(1), []")
    nb(
        "original = nn.Module.__call__\n"
        "nn.Module.__call__ = counted = lambda self, *a: calls.append(1) or original(self, *a)"
    )
    try:
        assert nn.Module.__call__ is nb["counted"]
        nb("y = layer(x)")
        scope = nbkit.get_graph("y").nodes[-1].scope
        assert (nb["calls"], scope.module.path, scope.parent) == ([1], "layer", None)
    finally:
        nb("%mode off\nnn.Module.__call__ = original")
    assert not changes_since(before)


def test_a_collectors_threshold_that_the_user_sets_stays():
    before = gc.get_threshold()
    try:
        with nbkit.mode("immediate"):
            gc.set_threshold(123)
        assert gc.get_threshold()[0] == 123
    finally:
        gc.set_threshold(*before)


def test_a_trace_on_another_thread_is_its_own(mode, before):
    layer, x = nn.Tanh(), torch.ones(2)
    with nbkit.mode(mode):
        a = x + 1
        graph = on_a_thread(lambda: nbkit.trace(layer, x))
        b = layer(a)
    assert ops() == ["add", "tanh"]
    assert nbkit.get_graph("b").nodes[-1].module == "layer"
    assert_close(graph(x * 3), layer(x * 3))
    assert not changes_since(before)


def test_traces_that_overlap_on_two_threads_keep_their_own_ops(before):
    both, graphs = threading.Barrier(2, timeout=30), {}

    def trace(op):
        def meet(x):
            both.wait()
            y = op(x)
            both.wait()
            return y

        graphs[op] = nbkit.trace(meet, torch.ones(2))

    threads = [threading.Thread(target=trace, args=(op,)) for op in (torch.sin, torch.cos)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    for op in (torch.sin, torch.cos):
        assert_close(graphs[op](torch.zeros(2)), op(torch.zeros(2)))
    assert not changes_since(before)


@pytest.mark.parametrize(
    ("first", "then"), [("immediate", "off"), ("off", "immediate"), ("graph", "immediate")]
)
def test_a_switch_from_another_thread_holds_from_the_next_cell(nb, first, then, before):
    nb["click"] = lambda: on_a_thread(lambda: nbkit.set_mode(then))
    nb["x"] = torch.ones(2)
    nb(f"%mode {first}\nclick()\na = x.sin()")
    assert nbkit.get_mode() == then and not changes_since(before)
    assert nb("type(x.cos())") is torch.Tensor
    assert ops() == ["sin"] * (first != "off") + ["cos"] * (then != "off")


def test_a_second_thread_records_into_a_workspace_of_its_own():
    def job():
        with nbkit.workspace("other"), nbkit.mode("immediate"):
            torch.ones(2).cos()
            return ops()

    def intruder():
        with pytest.warns(UserWarning, match="Another thread is recording"), nbkit.mode("immediate"):
            return torch.ones(1).neg().item()

    with nbkit.mode("immediate"):
        assert on_a_thread(job) == ["ones", "cos"]
        assert on_a_thread(intruder) == -1
        torch.zeros(2)
    assert ops() == ["zeros"]


@pytest.mark.parametrize("action", ["default", "always", "once"])
def test_warnings_are_those_of_plain_torch(action):
    x = torch.ones(2, 2)

    def said():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            for _ in range(3):
                x[:1, :1].std()
                x[:1, :1].std()
                F.softmax(x)
                F.mse_loss(x, x[0])
        return [(str(w.message), w.filename, w.lineno) for w in caught]

    plain = said()
    with nbkit.mode("immediate"):
        recorded = said()
    assert recorded == plain and len(plain) >= 3
