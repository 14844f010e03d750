"""Measure nbkit, and its peers where they are installed: `python benchmarks/run.py [PART ...]`.

Each measurement runs in a process of its own, on one thread. The output is Markdown.
"""

import argparse
import gc
import json
import os
import platform
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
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


def memory_growth() -> list[float]:
    """Megabytes gained after each quarter of 20,000 recorded training steps, each on a new batch."""
    import nbkit

    step, x, y = workloads.adam_step()
    step(x, y)
    start, grown = _resident(), []
    with nbkit.mode("immediate"):
        for index in range(1, 20_001):
            step(torch.randn_like(x), y)
            if index % 5_000 == 0:
                grown.append(_resident() - start)
    return grown


def _resident() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def scaling(nodes: int) -> list[float]:
    """Microseconds per node to record, prune, generate and fold; then milliseconds for one more cell."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    import nbkit

    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    shell.user_ns.update(model=workloads.Chain(nodes // 3), x=torch.randn(8, 8))
    shell.run_cell("%load_ext nbkit\n%immediate_on --i-know")
    nbkit.trace(torch.sin, torch.ones(1)).to_dot()
    gc.collect()
    graphs = []
    stages = [
        lambda: shell.run_cell("y = model(x)").raise_error(),
        lambda: graphs.append(nbkit.get_graph("y")),
        lambda: graphs[0].run(fetch="y"),
        lambda: graphs[0].to_dot(),
    ]
    per_node = [seconds(stage) / nodes * 1e6 for stage in stages]
    cells = [seconds(lambda n=n: shell.run_cell(f"z = x + {n}")) for n in range(21)]
    return [*per_node, statistics.median(cells) * 1e3]


def load_time() -> float:
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    start = time.perf_counter()
    shell.run_cell("%load_ext nbkit").raise_error()
    return time.perf_counter() - start


def measure(function: Callable[..., Any], *args: Any) -> Any:
    """Run one of the functions above in a new process. None if it fails, as some peers do."""
    command = [sys.executable, __file__, "--child", json.dumps([function.__name__, *args])]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"{function.__name__}{args} failed: {done.stderr.strip().splitlines()[-1:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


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
    results = {
        name: [measure(peer_speed, name, peer) or [None, None] for peer in present]
        for name in workloads.WORKLOADS
    }
    table(
        ["One capture, over eager", *present], [[name, *(r[0] for r in row)] for name, row in results.items()]
    )
    table(
        ["Replay, over eager", *present[:2]],
        [[name, *(r[1] for r in row[:2])] for name, row in results.items()],
    )


def compiled() -> None:
    rows = [[name, measure(compiled_speed, name)] for name in list(workloads.WORKLOADS)[:3]]
    table(["`Graph.compile()`", "over `torch.compile`"], rows)


def size() -> None:
    table(["Steps", "5,000", "10,000", "15,000", "20,000"], [["MB gained", *measure(memory_growth)]])
    headings = ["Nodes", "record, µs", "prune, µs", "generate and run, µs", "fold, µs", "a further cell, ms"]
    table(headings, [[f"{nodes:,}", *measure(scaling, nodes)] for nodes in (5_000, 50_000)])
    table(
        ["After `import torch`", "seconds"],
        [["`%load_ext nbkit`", statistics.median(measure(load_time) for _ in range(3))]],
    )


PARTS = {part.__name__: part for part in (speed, size, compiled, peers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        name, *arguments = json.loads(args.child)
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        print(json.dumps(globals()[name](*arguments)))
        return
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"no part named {unknown.pop()}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}\n")
    for name in args.parts or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
