"""How right and how quick `cost` and `compare` are: `python benchmarks/measuring.py [NAME ...]`.

Each benchmark has a process of its own, since two of them read that process's peak of memory (on Linux).
"""

import copy
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from workloads import Logits, gpt2

import nbkit

Step = Callable[[torch.Tensor], torch.Tensor]
GB = 1e9


def wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def resident(field: str) -> int:
    """`VmRSS` is the memory of this process now, and `VmHWM` the most that it has had."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def training_step(model: Logits) -> Step:
    optimizer = torch.optim.AdamW(model.parameters())

    def step(ids: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        return loss

    return step


def times() -> None:
    """The rows of GPT-2's table add up to its eager time, which is taken before and after the table."""
    model, ids = gpt2()
    assert isinstance(model, Logits)
    for name, call in (("forward", model), ("training step", training_step(model))):
        graph = nbkit.trace(call, ids)
        eager = [wall_seconds(lambda call=call: call(ids)) for _ in range(3)]
        table = graph.cost(by="module")
        eager += [wall_seconds(lambda call=call: call(ids)) for _ in range(3)]
        added = sum(row.seconds for row in table.rows)
        print(
            f"GPT-2 {name}: the rows add up to {added:.3f} s, {added / statistics.median(eager):.2f}x eager"
        )


def peak() -> None:
    """Graph mode's peak for a step of GPT-2 on 2 x 256 tokens, against the memory that the process takes."""
    ids = torch.randint(50257, (2, 256))
    with nbkit.mode("graph"):
        step = training_step(Logits())
    predicted = nbkit.trace(step, ids, mode="graph").cost().peak_bytes
    # A small model first, so that the code that torch loads on first use is not counted.
    training_step(Logits(n_layer=1, n_embd=12))(ids[:, :8])
    before = resident("VmRSS")
    step = training_step(Logits())
    step(ids)
    step(ids)
    measured = resident("VmHWM") - before
    print(
        f"GPT-2 peak: {predicted / GB:.2f} GB predicted, {measured / GB:.2f} GB measured, {predicted / measured:.2f}x"
    )


def llama() -> None:
    """A training step of Llama's default size on 4 x 2048 tokens, in graph mode."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with nbkit.mode("graph"):
        model = LlamaForCausalLM(LlamaConfig(use_cache=False))
        optimizer = torch.optim.AdamW(model.parameters())
        ids = nbkit.placeholder("ids", (4, 2048), torch.long)
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    start = time.process_time()
    table = nbkit.get_graph().cost(by="op")
    seconds = time.process_time() - start
    weights = sum(parameter.numel() for parameter in model.parameters())
    print(
        f"Llama, {weights / 1e9:.1f} billion parameters: {table.total.flops / 1e12:.0f} TFLOPs "
        f"({table.total.flops / (6 * weights * 4 * 2048):.2f}x 6ND), a peak of {table.peak_bytes / GB:.0f} GB; "
        f"worked out in {seconds:.1f} s, by a process that took {resident('VmHWM') / GB:.2f} GB"
    )


def compare() -> None:
    """Two GPT-2s, the same but for one `eps`: with gradients, and against one eager forward and backward."""
    reference, ids = gpt2()
    port = copy.deepcopy(reference)
    port.gpt2.transformer.h[7].ln_2.eps = 1e-3
    graphs = nbkit.trace(lambda ids: reference(ids), ids), nbkit.trace(lambda ids: port(ids), ids)
    before, start = resident("VmRSS"), time.process_time()
    report = nbkit.compare(*graphs)
    seconds, extra = time.process_time() - start, resident("VmHWM") - before
    start = time.process_time()
    reference(ids).sum().backward()
    print(
        f"Two GPT-2s: {report.node.module} found in {seconds:.1f} s, {seconds / (time.process_time() - start):.1f}x "
        f"a forward and backward pass, with {extra / GB:.2f} GB more memory"
    )


BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (times, peak, llama, compare)}

if __name__ == "__main__":
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    if "NBKIT_BENCHMARK" in os.environ:
        torch.set_num_threads(1)
        BENCHMARKS[names[0]]()
        sys.exit()
    for name in names:
        # glibc then gives every tensor's memory back when it is freed, so resident memory is live memory.
        returns = {"MALLOC_MMAP_THRESHOLD_": "65536"} if name == "peak" else {}
        environment = {**os.environ, "NBKIT_BENCHMARK": "1", **returns}
        subprocess.run([sys.executable, __file__, name], env=environment, check=True)
