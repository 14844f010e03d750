"""Make the pictures in docs/images, and print their sizes and times.

python docs/make_pictures.py [NAME ...]

The explorer's screenshots need Chromium on PATH.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

DOCS = Path(__file__).parent
IMAGES = DOCS / "images"
SETUP = """\
%load_ext nbkit
import torch, nbkit, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
nbkit.workspace().limit = 100_000
%immediate_on --i-know --fresh"""

EXPRESSION = """\
x = torch.tensor(2.0)
w = torch.tensor(-3.0, requires_grad=True)
b = torch.tensor(6.5, requires_grad=True)
y = (w * x + b).tanh()
loss = (y - 1) ** 2
loss.backward()"""

CNN = """\
%mode graph
class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3)
        self.fc = nn.Linear(800, 10)

    def forward(self, x):
        x = F.max_pool2d(self.conv1(x).relu(), 2)
        x = F.max_pool2d(self.conv2(x).relu(), 2)
        return self.fc(x.flatten(1))

model = ConvNet()
images = nbkit.placeholder("images", ("batch", 1, 28, 28))
logits = model(images)"""

RESNET = """\
from transformers import ResNetConfig, ResNetForImageClassification
%mode graph
model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
images = nbkit.placeholder("images", (1, 3, 224, 224))
logits = model(images).logits"""

GPT2 = """\
from transformers import GPT2Config, GPT2LMHeadModel
%mode graph
model = GPT2LMHeadModel(GPT2Config()).eval()
tokens = nbkit.placeholder("tokens", (1, 64), torch.long)
logits = model(tokens).logits"""

RNN = """\
xs = nbkit.feed("xs", torch.randn(100, 16, 8))
U = torch.randn(8, 32, requires_grad=True)
W = torch.randn(32, 32, requires_grad=True)
h = torch.zeros(16, 32)
for t in range({}):
    h = torch.tanh(xs[t % 100] @ U + h @ W)
summary = h.mean(0)"""

TRAINING = """\
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
opt = torch.optim.Adam(model.parameters())
batches = [(torch.randn(64, 64), torch.randint(10, (64,))) for _ in range(3)]
for x, y in batches:
    loss = F.cross_entropy(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()"""

FORK = """\
a = torch.tensor(2.0, requires_grad=True)
b = a * 3
c = a.square()
loss = b * c
loss.backward()
a.grad = None"""

# A cell with an id replaces the earlier one with that id, as an edited cell does.
EDITED = ["a = torch.tensor(1.0)", ("b = a * 2", "b"), "c = b + 1", ("b = a * 3", "b")]

ATTENTION = """\
def attend(query, keys, values):
    scores = query @ keys.T / 2
    weights = scores.softmax(-1)
    return weights @ values

query = nbkit.feed("query", torch.randn(6, 4))
keys = nbkit.feed("keys", torch.randn(12, {}))
values = nbkit.feed("values", torch.randn(12, 8))
out = attend(query, keys, values)"""

ENTROPY = """\
p = torch.tensor([0.0, 0.5, 0.5])
log_p = p.log()
entropy = -(p * log_p).sum()"""

# Each picture: its cells, what follows `%graph`. A cell may fail.
PICTURES = {
    "expression": ([EXPRESSION], ""),
    "cnn": ([CNN], "logits"),
    "resnet50": ([RESNET], "logits"),
    "gpt2": ([GPT2], "logits"),
    "slide": ([GPT2], "model.transformer.h.0 --no-plumbing --page 500x720"),
    "rnn": ([RNN.format(100)], "summary"),
    "training": ([TRAINING], "--step --backward"),
    "memory": ([TRAINING], "--step --color memory"),
    "failure": ([ATTENTION.format(5)], "--direction right"),
    "nan": ([ENTROPY], ""),
    "outdated": (EDITED, ""),
}
# Timed, but not kept.
TIMED = {"loop_5000": ([RNN.format(1000)], ""), "loop_50000": ([RNN.format(10000)], "")}


def processor_time():
    """That of the process which lays the picture out too."""
    return sum(os.times()[:4])


def draw(name, cells, line, scratch):
    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    with capture_output():
        for cell in (SETUP, *cells):
            source, cell_id = (cell, None) if isinstance(cell, str) else cell
            shell.run_cell(source, store_history=True, cell_id=cell_id)
    file = (IMAGES if name in PICTURES else scratch) / f"{name}.svg"
    graph = shell.run_line_magic("graph", f'{line} -o "{file}"')
    times = []
    for _ in range(5):
        start = processor_time()
        graph.draw(scratch / "timed.svg")
        times.append(processor_time() - start)
    width, height = re.search(r'width="(\d+)" height="(\d+)"', file.read_text()).groups()
    size = f"{width} × {height} px, {file.stat().st_size / 1000:.0f} KB"
    print(f"{name:12} {len(graph.nodes):7,} nodes  {size}, {sorted(times)[2]:.2f} s")
    shell.run_line_magic("unload_ext", "nbkit")
    InteractiveShell.clear_instance()


def screenshot_explorer(folder):
    sys.path.insert(0, str(DOCS.parent / "tests"))
    from browser import jupyterlab

    cell = ATTENTION.format(4).replace("torch.randn(6, 4)", "torch.randn(6, 4, requires_grad=True)")
    with jupyterlab(folder) as lab:
        page = lab.open(
            "explorer", [SETUP, f"{cell}\nout.square().sum().backward()", "%explore"], size=(1100, 1000)
        )
        lab.run_all(page)
        page.locator(".nbkit-canvas .node", has_text="weights = softmax").click()
        page.get_by_label("Heat map").first.wait_for()
        page.locator(".nbkit-viewer").screenshot(path=IMAGES / "explorer.png")

        page = lab.open("chain", [SETUP, FORK, "%explore loss"], size=(1100, 1000))
        lab.run_all(page)
        page.get_by_role("slider").press("End")
        page.locator(".nbkit-details", has_text="+ by").wait_for()
        page.get_by_role("slider").blur()
        page.locator(".nbkit-viewer").screenshot(path=IMAGES / "chain.png")


def screenshot_health(folder):
    """The first example of health.md."""
    sys.path.insert(0, str(DOCS.parent / "tests"))
    from browser import jupyterlab

    example = (DOCS / "health.md").read_text(encoding="utf-8").split("```")[1].removeprefix("python\n")
    with jupyterlab(folder) as lab:
        page = lab.open("health", [example], size=(1160, 1400))
        lab.run_all(page)
        page.locator(".jp-OutputArea-output", has_text="Training at").screenshot(path=IMAGES / "health.png")


if __name__ == "__main__":
    known = [*PICTURES, *TIMED, "explorer", "health"]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"There is no picture named {min(unknown)}. There are: {', '.join(known)}.")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or known:
            if name == "explorer":
                screenshot_explorer(Path(scratch))
            elif name == "health":
                screenshot_health(Path(scratch))
            else:
                draw(name, *(PICTURES | TIMED)[name], Path(scratch))
