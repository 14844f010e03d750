"""Measure nbkit, and its peers where they are installed: `python benchmarks/run.py [PART ...]`.

Each measurement runs in a process of its own, on one thread. The output is Markdown.
"""

import argparse
import contextlib
import gc
import io
import multiprocessing
import os
import platform
import statistics
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from typing import Any

import torch
import workloads
from timing import ratio, seconds

PEERS = ("torch.jit.trace", "torch.export", "torchview", "torchlens")


def nbkit_speed(name: str) -> list[float]:
    """Recording and replay, each over eager."""
    import nbkit

    model, x = workloads.WORKLOADS[name]()
    with torch.no_grad():
        graph = nbkit.trace(model, x)
        feed, fetch = {graph.inputs[0].name: x}, graph.nodes[-1].name
        torch.testing.assert_close(graph.run(feed, fetch), model(x))
        return [
            ratio(lambda: model(x), lambda: model(x), lambda: nbkit.mode("immediate")),
            ratio(lambda: nbkit.trace(model, x), lambda: model(x), rounds=5),
            ratio(lambda: graph.run(feed, fetch), lambda: model(x)),
        ]


def peer_speed(name: str, peer: str) -> list[float | None]:
    """One capture and, if the peer can, a replay, each over eager."""
    model, x = workloads.WORKLOADS[name]()
    captures: dict[str, Callable[[], Any]] = {
        "torch.jit.trace": lambda: torch.jit.trace(model, x, check_trace=False),
        "torch.export": lambda: torch.export.export(model, (x,)),
        "torchview": lambda: __import__("torchview").draw_graph(model, input_data=x),
        "torchlens": lambda: __import__("torchlens").trace(model, x),
    }
    with torch.no_grad():
        captured = captures[peer]()
        capture = ratio(captures[peer], lambda: model(x), rounds=3)
        if not peer.startswith("torch."):
            return [capture, None]
        replay = captured.module() if peer == "torch.export" else captured
        for _ in range(3):
            replay(x)
        return [capture, ratio(lambda: replay(x), lambda: model(x))]


def compiled_speed(name: str) -> float:
    import nbkit

    model, x = workloads.WORKLOADS[name]()
    with torch.no_grad():
        ours, theirs = nbkit.trace(model, x).compile(), torch.compile(model)
        torch.testing.assert_close(ours(x), theirs(x), rtol=1e-3, atol=1e-4)
        return ratio(lambda: ours(x), lambda: theirs(x))


def training_speed(name: str) -> list[float]:
    import nbkit

    step, x, y = workloads.TRAININGS[name]()
    graph = nbkit.trace(step, x, y)
    return [
        ratio(lambda: step(x, y), lambda: step(x, y), lambda: nbkit.mode("immediate")),
        ratio(lambda: graph(x, y), lambda: step(x, y)),
    ]


def graph_mode_speed(name: str) -> list[float]:
    """Microseconds per node, and the same over eager."""
    import nbkit

    model, x = workloads.WORKLOADS[name]()
    with torch.no_grad():
        nodes = len(nbkit.trace(model, x, mode="graph").nodes)
        over_eager = ratio(lambda: model(x), lambda: model(x), lambda: nbkit.mode("graph"))
        return [over_eager * seconds(lambda: model(x), 20) / nodes * 1e6, over_eager]


def long_training() -> list[float]:
    """Megabytes gained after 10,000 and 15,000 recorded training steps, each on a new batch."""
    import nbkit

    step, x, y = workloads.adam_step()
    step(x, y)
    start, grown = _resident(), []
    with nbkit.mode("immediate"):
        for index in range(1, 15_001):
            step(torch.randn_like(x), y)
            if index in (10_000, 15_000):
                grown.append(_resident() - start)
    return grown


def memory_gained(source: str) -> float:
    """Megabytes gained through one recorded cell."""
    run = _notebook()
    run("x = torch.ones(1000, 1000); array = x.numpy().copy(); w = torch.ones(1000, requires_grad=True)")
    start = _resident()
    run(source)
    return _resident() - start


def _resident() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def _notebook() -> Callable[..., Any]:
    """A function that runs a cell in immediate mode, and shows none of its output."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    shell.user_ns.update(workloads=workloads)

    def run(source: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(source, store_history=True).raise_error()

    run("%load_ext nbkit\nimport torch, nbkit\n%immediate_on --i-know")
    return run


def scaling(nodes: int) -> list[float]:
    """Microseconds per node to record, prune, generate and fold; then milliseconds for small requests."""
    import nbkit

    run = _notebook()
    run(f"model, x = workloads.Chain({nodes // 3}), torch.randn(8, 8)")
    nbkit.trace(torch.sin, torch.ones(1)).to_dot()
    gc.collect()
    graphs = []
    stages = [
        lambda: run("y = model(x)"),
        lambda: graphs.append(nbkit.get_graph("y")),
        lambda: graphs[0].run(fetch="y"),
        lambda: graphs[0].to_dot(),
    ]
    per_node = [seconds(stage) / nodes * 1e6 for stage in stages]
    cells = [seconds(lambda n=n: run(f"z = torch.ones(2) + {n}")) for n in range(21)]
    replays = [seconds(lambda: run("%replay z")) for _ in range(5)]
    return [*per_node, statistics.median(cells) * 1e3, statistics.median(replays) * 1e3]


def long_cell(lines: int) -> float:
    run = _notebook()
    run("x = torch.ones(2) * 1")
    return seconds(lambda: run("\n".join(f"y = x * {n}" for n in range(lines)))) / lines * 1e3


def logged_cells(cells: int) -> float:
    import nbkit

    run = _notebook()
    run("x = torch.ones(4)\nprint(x.sum().item())\nnbkit.get_graph()")
    for n in range(cells):
        run(f"loss = (x * {n}).sum()\nnumber = loss.item()\nprint(number)")
    return seconds(nbkit.get_graph) / cells * 1e3


def graph_mode_reads(reads: int) -> float:
    run = _notebook()
    source = (
        "slots, total = torch.randint(5, ({0},)), torch.zeros(5)\nfor j in range({0}): total[slots[j]] += 1"
    )
    run(f"%immediate_off\n{source.format(3)}")
    return seconds(lambda: run(source.format(reads))) / reads * 1e3


def load_time() -> float:
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    return seconds(lambda: shell.run_cell("%load_ext nbkit").raise_error())


def measure(function: Callable[..., Any], *args: Any) -> Any:
    """Run one of the functions above in a copy of this process, which has loaded torch and not nbkit."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *args).result()


def measure_peer(name: str, peer: str) -> list[float | None]:
    """Some peers fail on some workloads."""
    try:
        return measure(peer_speed, name, peer)
    except Exception as error:
        print(f"{peer} failed on {name}: {error!r:.200}", file=sys.stderr)
        return [None, None]


def table(headings: list[str], rows: list[list[Any]]) -> None:
    def cell(item: Any) -> str:
        return (
            item if isinstance(item, str) else "–" if item is None else f"{item:.{3 if item < 1000 else 4}g}"
        )

    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(cell, row))} |")
    print(flush=True)


def speed() -> None:
    rows = [[name, *measure(nbkit_speed, name)] for name in workloads.WORKLOADS]
    for name in workloads.TRAININGS:
        recorded, replayed = measure(training_speed, name)
        rows.append([name, recorded, None, replayed])
    table(["Over eager", "immediate mode", "one `trace`", "`run`"], rows)
    rows = [[name, *measure(graph_mode_speed, name)] for name in list(workloads.WORKLOADS)[:3]]
    table(["Graph mode", "µs per node", "over eager"], rows)


def peers() -> None:
    present = [peer for peer in PEERS if find_spec(peer.partition(".")[0])]
    results = {name: [measure_peer(name, peer) for peer in present] for name in workloads.WORKLOADS}
    table(
        ["One capture, over eager", *present], [[name, *(r[0] for r in row)] for name, row in results.items()]
    )
    table(
        ["Replay, over eager", *present[:2]],
        [[name, *(r[1] for r in row[:2])] for name, row in results.items()],
    )


def compiled() -> None:
    rows = [[name, measure(compiled_speed, name)] for name in ("chain", "mlp")]
    table(["`Graph.compile()`", "over `torch.compile`"], rows)


def memory() -> None:
    rows = [[name, measure(memory_gained, source)] for name, source in workloads.MEMORY.items()]
    first, whole = measure(long_training)
    table(["Recorded", "MB gained"], [*rows, ["10,000 Adam steps", first], ["15,000 Adam steps", whole]])


def size() -> None:
    headings = ["Nodes", "record, µs", "prune, µs", "generate and run, µs", "fold, µs"]
    rows = [[f"{nodes:,}", *measure(scaling, nodes)] for nodes in (5_000, 50_000)]
    table([*headings, "a further cell, ms", "`%replay` of it, ms"], rows)
    jobs = {
        "Recording one cell, per line": long_cell,
        "`get_graph()`, per cell that logs a number": logged_cells,
        "Graph mode, per value read": graph_mode_reads,
    }
    table(
        ["Milliseconds", "of 50", "of 400"], [[n, measure(f, 50), measure(f, 400)] for n, f in jobs.items()]
    )
    table(
        ["After `import torch`", "seconds"],
        [["`%load_ext nbkit`", statistics.median(measure(load_time) for _ in range(3))]],
    )


PARTS = {part.__name__: part for part in (speed, memory, size, compiled, peers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"no part named {unknown.pop()}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(
        f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}\n", flush=True
    )
    for name in args.parts or PARTS:
        if name in ("speed", "peers"):
            workloads.load_libraries()
        PARTS[name]()


if __name__ == "__main__":
    main()
