"""Times `Graph.fit` against the eager loop that its step came from, and takes a step from a very long loop.

Run with `python benchmarks/fitting.py`, or with `--long` for the loop of 200,000 passes.
"""

import contextlib
import io
import platform
import sys
import time
from collections.abc import Callable, Sequence

import torch
from timing import ratio
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import nbkit

Batches = Sequence[tuple[torch.Tensor, torch.Tensor]]
STEPS, LONG = 500, 200_000


def mlp(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1352, 10)
    )


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(16 * 32, 10))


# Each is a model and the shape of its batch.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "MLP, 16 wide": (lambda: mlp(16), (8, 16)),
    "MLP, 256 wide": (lambda: mlp(256), (64, 256)),
    "CNN": (cnn, (16, 1, 28, 28)),
    "Transformer": (transformer, (8, 16, 32)),
}


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches) -> None:
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def batches_of(shape: tuple[int, ...]) -> Batches:
    return [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(10)] * (STEPS // 10)


def step_of(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches) -> nbkit.Graph:
    nbkit.workspace().reset()
    with nbkit.mode("immediate"):
        train(model, optimizer, batches)
    start = time.process_time()
    step = nbkit.get_graph(step=-1)
    if len(batches) == LONG:
        print(f"after {LONG:,} passes, `get_graph` took {time.process_time() - start:.1f} s")
    return step


def fit_over_eager(model: nn.Module, batches: Batches) -> float:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    step = step_of(model, optimizer, batches[:3])
    with contextlib.redirect_stderr(io.StringIO()):
        return ratio(lambda: step.fit(batches), lambda: train(model, optimizer, batches), rounds=3)


def long_loop() -> None:
    batches, model, twin = batches_of((8, 16)), nn.Linear(16, 10), nn.Linear(16, 10)
    step = step_of(model, torch.optim.SGD(model.parameters(), lr=0.1), list(batches) * (LONG // STEPS))
    twin.load_state_dict(model.state_dict())
    train(twin, torch.optim.SGD(twin.parameters(), lr=0.1), batches)
    step.fit(batches)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    print(f"{STEPS} further steps left the same weights as the loop")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.machine()}")
    if "--long" in sys.argv:
        long_loop()
    else:
        for name, (make, shape) in MODELS.items():
            print(
                f"{name}: `fit` takes {fit_over_eager(make(), batches_of(shape)):.2f} times as long as the loop"
            )
