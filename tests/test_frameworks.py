"""Training under Lightning, the transformers Trainer, accelerate and PEFT, each as it comes."""

import re
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

import nbkit

PRELUDE = """\
import tempfile, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
def prepare(x):
    return x / x.std(0)
"""
ROWS = """
rows = [(torch.randn(4), torch.randint(3, ())) for _ in range(19)]
batches = DataLoader(rows, 4)
net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 3))
opt = torch.optim.Adam(net.parameters(), lr=0.05)
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
"""
LIGHTNING = f"""{ROWS}
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net
    def training_step(self, batch, index):
        x, y = batch
        loss = F.cross_entropy(self.net(prepare(x)), y)
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss
    def configure_optimizers(self):
        return [opt], [dict(scheduler=schedule, interval="step")]
class InTurn(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
    def training_step(self, batch, index):
        for own in self.optimizers():
            self.toggle_optimizer(own)
            own.zero_grad()
            self.manual_backward(F.cross_entropy(self.net(batch[0]), batch[1]))
            own.step()
            self.untoggle_optimizer(own)
    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (net[:2], net[2:])]
def trainer(**options):
    return lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu", **options)
"""
ACCELERATE = f"""{ROWS}
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
net, opt, batches, schedule = accelerator.prepare(net, opt, batches, schedule)
"""
ACCELERATED = """
for x, y in batches:
    with accelerator.accumulate(net):
        accelerator.backward(F.cross_entropy(net(prepare(x)), y))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(net.parameters(), 0.3)
        opt.step()
        schedule.step()
        opt.zero_grad()
"""
GPT = """
import transformers
net = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=20))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (10, 5))]
batches = DataLoader(rows, 4)
"""
ADAPTER = """
import peft
net = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True))
"""
TRAINER = """
import transformers
opt = torch.optim.AdamW(net.parameters(), lr=0.05)
schedule = transformers.get_linear_schedule_with_warmup(opt, 1, 9)
def train():
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder, num_train_epochs=1, logging_steps=2, save_strategy="no", report_to=[], use_cpu=True, seed=2
        )
        trainer = transformers.Trainer(net, options, train_dataset=rows, optimizers=(opt, schedule))
        trainer.get_train_dataloader = lambda: batches
        trainer.train()
"""


class Kind(NamedTuple):
    needs: str
    setup: str
    loop: str
    # A layer that its picture has to show.
    layer: str = "BatchNorm1d"


KINDS = {
    "lightning": Kind("lightning", LIGHTNING, "trainer(gradient_clip_val=0.3).fit(Lit(), batches)"),
    "lightning, accumulating": Kind(
        "lightning",
        LIGHTNING,
        "trainer(accumulate_grad_batches=2, precision='bf16-mixed').fit(Lit(), batches)",
    ),
    "lightning, by hand": Kind("lightning", LIGHTNING, "trainer().fit(InTurn(), batches)"),
    "accelerate": Kind("accelerate", ACCELERATE, ACCELERATED),
    "trainer": Kind("transformers", GPT + TRAINER, "train()", "GPT2Block"),
    "trainer with an adapter": Kind("peft", GPT + ADAPTER + TRAINER, "train()", "GPT2Block"),
}


@pytest.fixture(autouse=True)
def quiet_frameworks():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "The step|The loop|The recorded passes|A Python number|A step takes")
        yield


def record(nb, setup, loop):
    for cell in (PRELUDE + setup, "%immediate_on --i-know", loop, "%mode off"):
        nb(cell)


@pytest.mark.parametrize("name", KINDS)
def test_the_step_draws_saves_and_goes_on_as_the_framework_would(nb, name, tmp_path):
    kind, twin = KINDS[name], {"__name__": "__main__"}
    pytest.importorskip(kind.needs)
    exec(PRELUDE + kind.setup, twin)
    exec(kind.loop, twin)
    torch.manual_seed(2)
    exec(kind.loop, twin)

    record(nb, kind.setup, kind.loop)
    step = nbkit.get_graph(step=-1)
    assert kind.layer in step.to_dot().source
    assert not [node for node in step.nodes if node.op == "item" or "self.log" in node.source.text]
    step.save(tmp_path / "step.nbkit")
    losses = []
    for graph in (step, nbkit.load(tmp_path / "step.nbkit")):
        torch.manual_seed(2)
        losses.append(graph.fit(nb["batches"], fetch="loss"))
    assert_close(nb["net"].state_dict(), twin["net"].state_dict(), rtol=0, atol=0)
    assert_close(*losses, rtol=0, atol=0)


CONSTANT_COLUMN = "\nfor x, _ in rows:\n    x[0] = 0\n"
OWN_MODEL = """
class Net(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(prepare(x)), labels)}
net = Net(4, 3)
rows = [{"x": torch.randn(4) * torch.arange(4), "labels": 1} for _ in range(8)]
batches = DataLoader(rows, 4)
"""
ADAPTED = """
import peft
class Net(nn.Sequential):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(prepare(x)), labels)}
net = peft.get_peft_model(Net(nn.Linear(4, 3)), peft.LoraConfig(r=2, target_modules=["0"]))
"""
SPOILED = {
    "lightning": (LIGHTNING + CONSTANT_COLUMN, "trainer().fit(Lit(), batches)"),
    "accelerate": (ACCELERATE + CONSTANT_COLUMN, ACCELERATED),
    "transformers": (OWN_MODEL + TRAINER, "train()"),
    "peft": (OWN_MODEL + ADAPTED + TRAINER, "train()"),
}


@pytest.mark.parametrize("framework", SPOILED)
def test_why_points_into_the_users_code(nb, framework):
    pytest.importorskip(framework)
    record(nb, *SPOILED[framework])
    assert nbkit.why().node.source.text.strip() == "return x / x.std(0)"


def test_a_shape_error_under_lightning_keeps_every_line_of_the_users(nb):
    pytest.importorskip("lightning")
    nb(PRELUDE + LIGHTNING.replace("nn.Linear(4, 6)", "nn.Linear(5, 6)"))
    nb("%immediate_on --i-know")
    assert isinstance(nb.run("trainer().fit(Lit(), batches)").error_in_exec, RuntimeError)
    report = str(nbkit.why())
    assert "trainer().fit(Lit(), batches)" in report
    assert "self.net(prepare(x))" in report


def test_an_adapter_in_training_mode_replays(nb):
    pytest.importorskip("peft")
    nb(PRELUDE + GPT + "ids = rows[0]['labels'][None]")
    nb("%immediate_on --i-know")
    nb(ADAPTER + "net.train()")
    nb("loss = net(input_ids=ids, labels=ids).loss")
    nb("%mode off")
    assert_close(nb("%replay loss"), nb["loss"])


def test_lengths_that_the_loop_never_had_can_be_assumed(nb):
    pytest.importorskip("transformers")
    setup = (
        GPT
        + "def padded(*sizes):\n    return [{key: torch.randint(20, s) for key in rows[0]} for s in sizes]\n"
    )
    record(
        nb, setup + TRAINER + "batches = DataLoader(padded((4, 5), (4, 7), (2, 3), (4, 6)), None)", "train()"
    )
    step, later = nbkit.get_graph(step=-1), nb("padded((3, 9))")
    with pytest.raises(nbkit.Refusal, match="add `assume=True`"):
        step.fit(later)
    torch.manual_seed(2)
    expected = nb["net"](**later[0]).logits
    torch.manual_seed(2)
    assert_close(step.run(later[0], "net.lm_head", assume=True), expected)


def test_no_code_names_a_framework():
    names = re.compile(r"\b(lightning|transformers|accelerate|peft)\b", re.I)
    sources = Path(nbkit.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if names.search(path.read_text(encoding="utf-8"))] == []
