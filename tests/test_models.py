"""Real architectures, unmodified, replay with eager's result from both modes."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close

import nbkit

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {"vocab_size": 50, **SMALL}


def tokens(rows=2, length=7):
    return torch.randint(3, 50, (rows, length))


def images(rows=2):
    return torch.randn(rows, 3, 32, 32)


ARCHITECTURES = {
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50)),
        tokens,
    ),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), tokens),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), tokens),
    "t5": (lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=50, d_model=16, d_ff=32, num_layers=2)), tokens),
    "mamba": (
        lambda: hf.MambaForCausalLM(hf.MambaConfig(vocab_size=50, hidden_size=16, num_hidden_layers=2)),
        tokens,
    ),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **SMALL)), images),
    "resnet": (
        lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        images,
    ),
    "convnext": (
        lambda: hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
        images,
    ),
    "swin": (
        lambda: hf.SwinModel(
            hf.SwinConfig(image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
        ),
        images,
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("training", [False, True])
def test_transformers_model_replays(mode, name, training):
    build, sample = ARCHITECTURES[name]
    model = build().train(training)
    graph = nbkit.trace(model, sample(), mode=mode)
    fresh = sample()
    torch.manual_seed(1)
    got = graph(fresh)
    torch.manual_seed(1)
    want = model(fresh)
    assert type(got) is type(want)
    assert_close(got[0], want[0])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers_model_built_while_recording_has_eager_weights(mode, name):
    build, sample = ARCHITECTURES[name]
    x = sample()
    torch.manual_seed(3)
    eager = build().eval()
    with nbkit.mode(mode):
        model = build().eval()
        out = model(x)[0]
    graph = nbkit.get_graph()
    torch.manual_seed(3)
    graph.startup.run()
    assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    x = sample()
    assert_close(graph.run({"x": x}, "out"), eager(x)[0])


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_transformers_model_follows_free_sizes(mode, name):
    model = ARCHITECTURES[name][0]().eval()
    example = tokens()
    with nbkit.mode(mode):
        if mode == "graph":
            ids = nbkit.placeholder("ids", ("batch", "length"), torch.long)
        else:
            ids = nbkit.feed("ids", example, dynamic={0: "batch", 1: "length"})
        logits = model(ids).logits
    graph = nbkit.get_graph("logits")
    assert graph.nodes[-1].shape == ("batch", "length", 50)
    fresh = tokens(3, 11)
    assert_close(graph.run({"ids": fresh}, "logits"), model(fresh).logits)


def test_a_traced_call_returns_its_own_cache(mode):
    model = ARCHITECTURES["gpt2"][0]().eval()
    graph, fresh = nbkit.trace(model, tokens(), mode=mode), tokens()
    assert_close(graph(fresh).past_key_values.layers[1].keys, model(fresh).past_key_values.layers[1].keys)


def packed(lstm, x):
    sequence = nn.utils.rnn.pack_padded_sequence(
        x, torch.tensor([3, 5, 2]), batch_first=True, enforce_sorted=False
    )
    return nn.utils.rnn.pad_packed_sequence(lstm(sequence)[0], batch_first=True)[0]


LAYERS = {
    "rnn": (lambda: nn.RNN(8, 4, batch_first=True), lambda m, x: m(x)[0]),
    "lstm": (lambda: nn.LSTM(8, 4, 2, dropout=0.5, bidirectional=True), lambda m, x: m(x)[1][1]),
    "gru": (lambda: nn.GRU(8, 4), lambda m, x: m(x)[0]),
    "packed": (lambda: nn.LSTM(8, 4), packed),
    "cell": (lambda: nn.LSTMCell(8, 4), lambda m, x: m(x[:, 1], m(x[:, 0]))[0]),
    "attention": (lambda: nn.MultiheadAttention(8, 2, 0.2, batch_first=True), lambda m, x: m(x, x, x)[0]),
    "transformer": (
        lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        lambda m, x: m(x, x, tgt_mask=m.generate_square_subsequent_mask(5)),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("training", [False, True])
def test_torch_layer_replays(mode, name, training):
    build, call = LAYERS[name]
    layer, fresh = build().train(training), torch.randn(3, 5, 8)
    with torch.set_grad_enabled(training):
        graph = nbkit.trace(lambda x: call(layer, x), torch.randn(3, 5, 8), mode=mode)
        torch.manual_seed(1)
        got = graph(fresh)
        torch.manual_seed(1)
        assert_close(got, call(layer, fresh), rtol=0, atol=0)


def test_200_replayed_steps_match_200_eager_steps(mode):
    digits = load_digits()
    data = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    batches = [[part[i * 7 : i * 7 + 32] for part in data] for i in range(200)]

    def build():
        model = nn.Sequential(
            nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10)
        )
        opt = torch.optim.Adam(model.parameters(), 0.01)
        return model, opt, torch.optim.lr_scheduler.CosineAnnealingLR(opt, 200)

    def step(model, opt, schedule, x, y):
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        schedule.step()
        return loss

    torch.manual_seed(0)
    eager = build()
    wanted = [step(*eager, *batch).item() for batch in batches]
    with nbkit.mode(mode):
        recorded = build()
        step(*recorded, nbkit.feed("x", batches[0][0]), nbkit.feed("y", batches[0][1]))
    graph = nbkit.get_graph()
    # Twice, since starting again must also restart the optimizer and the schedule.
    for _ in range(2):
        torch.manual_seed(0)
        graph.startup.run()
        assert [graph.run({"x": x, "y": y}, "loss").item() for x, y in batches] == wanted
        assert_close(recorded[0].state_dict(), eager[0].state_dict(), rtol=0, atol=0)
    assert wanted[-1] < 0.3


LLAMA = """
import resource, torch, nbkit
from transformers import LlamaConfig, LlamaForCausalLM
with nbkit.mode("graph"):
    model = LlamaForCausalLM(LlamaConfig())
    logits = model(nbkit.placeholder("ids", ("batch", 16), torch.long)).logits
graph = nbkit.get_graph("logits")
assert "LlamaDecoderLayer" in graph.to_dot().source
print(sum(p.numel() for p in model.parameters()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_a_7b_llama_is_built_called_and_drawn_without_its_weights():
    # Through a shell, since a process inherits the peak of the one that forked it.
    command = ["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, LLAMA]
    parameters, kilobytes = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
    assert parameters == 6_738_415_616
    assert kilobytes < 1e6
