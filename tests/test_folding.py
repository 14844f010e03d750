"""What pictures open, put away and mark."""

import re

import pytest
import torch
import torch.nn.functional as F
from IPython.core.error import UsageError
from picture import Picture
from torch import nn

import nbkit
from nbkit.parallel.averaging import averaged
from nbkit.parallel.collectives import Workers


class Norm(nn.Module):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = [part.view(2, 5, 2, 4).transpose(1, 2) for part in self.qkv(x).split(8, -1)]
        y = F.scaled_dot_product_attention(q, k, v)
        return self.out(y.transpose(1, 2).contiguous().view(2, 5, 8))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2 = Norm(), Attention(), Norm()
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(9, 8), Norm(), nn.Linear(8, 9)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


@pytest.fixture
def trained(nb):
    nb["model"] = GPT()
    nb("""opt = torch.optim.SGD(model.parameters(), 0.1)
batches = [torch.randint(9, (2, 5)) for _ in range(3)]
def train():
    for tokens in batches:
        loss = model(tokens).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
def main():
    train()
%immediate_on
main()""")
    return nb


def test_attention_opens_before_a_norm_and_wrappers_take_no_frame(trained):
    picture = Picture(trained("%graph"))
    assert picture.frames[0] == "loop ×3 In[2], line 4, in train · pass 3"
    assert "attn Attention" in picture.frames and "norm Norm" in picture.titles
    assert picture.size[1] <= 1200


def test_a_step_has_no_loop(trained):
    assert Picture(trained("%graph --step")).frames[0] == "model GPT"
    assert "SGD.step()" in trained("%explore --step 1").picture


def test_a_module_is_drawn_by_its_address_with_its_input_outside(trained):
    graph = trained("%graph model.blocks.1.attn")
    picture = Picture(graph)
    assert picture.frames[0] == "model.blocks.1.attn Attention"
    assert picture.titles[:2] == ["model.blocks.1.norm1", "qkv Linear"]
    assert "blocks.0–2 Block ×3" in " ".join(Picture(trained("%graph model.blocks")).frames)


def test_the_modules_that_a_picture_names_can_be_typed_back(trained):
    picture = Picture(trained("%graph model.blocks.0 --depth 1"))
    (frame,) = picture.frames
    layers = [title.split()[0] for title in picture.titles if re.fullmatch(r"\S+ [A-Z]\w+", title)]
    assert layers == ["norm1", "attn", "norm2", "mlp"]
    for address in (picture.titles[0], *(f"{frame.split()[0]}.{layer}" for layer in layers)):
        assert nbkit.fetch(address).shape == (2, 5, 8)


def test_plumbing_can_be_left_out(trained):
    picture = Picture(trained("%graph model.blocks.0.attn --no-plumbing"))
    assert [title.partition("(")[0].split()[-1] for title in picture.titles[1:]] == [
        "Linear", "split", "scaled_dot_product_attention", "Linear"
    ]  # fmt: skip
    assert len(picture.arrows) == 4


def test_only_what_changes_no_number_is_plumbing():
    graph = nbkit.trace(lambda x: ((x + 0).double()[None, :][:, :3] * 1 + 1).T, torch.zeros(9))
    assert Picture(graph, plumbing=False).titles == ["x input", "…[:, :3]", "… + 1", "output = .T"]


@pytest.mark.parametrize("page, size", [("slide", (1280, 720)), ("300x200", (300, 200))])
def test_a_picture_fits_a_given_page(trained, page, size):
    picture = Picture(trained(f"%graph --step --page {page}"))
    assert picture.size[0] <= size[0] and picture.size[1] <= size[1]
    assert ("model GPT" in picture.frames) == (page == "slide")


@pytest.mark.parametrize("page", ["poster", "12x9"])
def test_a_bad_page_fails_the_cell(trained, page):
    with pytest.raises(UsageError, match="`page` is slide, a4, letter, or a width and a height"):
        trained(f"%graph --page {page}")


def test_one_update_arrow_goes_to_the_whole_model(trained):
    graph = trained("%graph train.loss --backward")
    updates = [arrow for arrow in Picture(graph).arrows if arrow[2] == "update"]
    assert len(updates) == 1 and updates[0][0] == "SGD.step()"
    assert "ltail=cluster_p1" in graph.to_dot(backward=True).source


def test_memory_shades_folded_boxes_and_has_a_legend():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 750), nn.ReLU()), nn.Linear(750, 500))
    graph = nbkit.trace(model, torch.zeros(1, 4))
    picture = Picture(graph, color="memory", depth=1)
    assert [rows[-1].rpartition(" ")[2] for rows in picture.boxes[1:]] == ["75%", "25%"]
    assert picture.note.startswith("Memory of new results")
    assert len(set(re.findall(r'fillcolor="(#\w{6})"', graph.to_dot(color="memory", depth=1).source))) == 3


def test_time_falls_back_on_flops_where_there_are_no_values(nb):
    assert Picture(nbkit.trace(torch.tanh, torch.zeros(9)), color="time").note.startswith("Time")
    nb('%immediate_off\ny = nbkit.placeholder("x", (3, 3)) @ torch.ones(3, 3)')
    assert Picture(nb("%graph --color time")).note.startswith("FLOPs")


def test_a_gan_shows_its_convolutions_and_opens_each_network_once(nb):
    nb("""class Net(nn.Module):
    def __init__(self, conv):
        super().__init__()
        stages = [(conv(n, n + 1, 1), nn.BatchNorm2d(n + 1), nn.ReLU()) for n in range(1, 6)]
        self.main = nn.Sequential(*sum(stages, ()), conv(6, 1, 1))
    def forward(self, x):
        return self.main(x)
g, d, x = Net(nn.ConvTranspose2d), Net(nn.Conv2d), torch.randn(2, 1, 3, 3)
%immediate_on
loss = d(x).mean() - d(g(x)).mean()""")
    picture = Picture(nb("%graph"))
    assert sorted(picture.frames) == ["d Net", "g Net"]
    assert sum("Conv2d" in title for title in picture.titles) == 6
    assert sum("ConvTranspose2d" in title for title in picture.titles) == 6


def test_layers_written_by_hand_are_drawn_as_layers(nb):
    nb("""class Scale:
    def __call__(self, x):
        y = x * 2
        self.mean = x.mean()
        return y
class Squash:
    def __call__(self, x):
        return x.tanh()
%immediate_on
x = torch.ones(9)
for layer in (Scale(), Squash(), Scale()):
    x = layer(x)""")
    boxes = Picture(nb("%graph --depth 0")).boxes
    assert [rows[0] for rows in boxes[1:]] == ["Scale", "Squash", "Scale"]
    assert boxes[1][1].endswith("(9,)")


def test_batch_norm_shows_its_parameters():
    features = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.ReLU())
    graph = nbkit.trace(nn.Sequential(features, nn.Linear(4, 2)), torch.randn(3, 8))
    tails = {tail for tail, head, _ in Picture(graph, parameters=True).arrows if "BatchNorm1d" in head}
    assert {"weight parameter", "bias parameter", "running_mean buffer"} < {
        t.rpartition(".")[2] for t in tails
    }


def test_a_startup_is_drawn_by_layer(nb):
    nb["Attention"] = Attention
    nb("%immediate_off\nmodel = Attention()\ny = model(torch.ones(2, 5, 8))")
    picture = Picture(nb("%graph --startup"))
    assert (picture.frames, picture.titles) == (["model Attention"], ["qkv Linear", "out Linear"])


def test_outdated_values_are_marked_with_the_cell_to_run_again(nb):
    nb("%immediate_on\na = torch.tensor(1.0)")
    nb("b = a * 2", cell_id="b")
    nb("c = b + 1")
    nb("b = a * 3", cell_id="b")
    boxes = {rows[0]: rows[2:] for rows in Picture(nb("%graph")).boxes}
    assert boxes["b = a * 2"] == ["outdated: b was made anew in In[5]", "run In[4] again"]
    assert (boxes["c = b + 1"], boxes["b = a * 3"]) == (["outdated"], [])


@pytest.fixture
def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=12, n_layer=3, vocab_size=20, n_positions=16)
    return transformers.GPT2LMHeadModel(config).eval()


def test_gpt2_traced_through_a_lambda_fits_a_page(gpt2):
    picture = Picture(nbkit.trace(lambda ids: gpt2(ids).logits, torch.ones(1, 4).long()))
    assert picture.size[1] <= 1200 and {"h.0–2 GPT2Block ×3", "attn GPT2Attention"} < set(picture.frames)


def test_generate_is_drawn_as_a_loop_around_the_model(nb, gpt2):
    nb["model"] = gpt2
    nb("%immediate_on\nout = model.generate(torch.ones(1, 3).long(), max_new_tokens=6, pad_token_id=0)")
    picture = Picture(nb("%graph out"))
    assert re.fullmatch(r"loop ×\d in generate\(\) · pass \d", picture.frames[1])
    assert picture.frames[2] == "model GPT2LMHeadModel"
    assert not any(title.startswith("ops ") for title in picture.titles)


def test_a_step_under_lightning_shows_the_model_and_not_the_bookkeeping(nb):
    pytest.importorskip("lightning")
    nb("""import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
    def training_step(self, x):
        loss = self.fc(x).mean()
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
model, loader = Lit(), torch.utils.data.DataLoader(torch.randn(8, 4), 2)
trainer = lightning.Trainer(max_epochs=1, barebones=True, gradient_clip_val=1.0, accelerator="cpu")
%immediate_on
trainer.fit(model, loader)""")
    picture = Picture(nb("%graph --step"))
    assert picture.frames == ["training_step()"] and len(picture.boxes) <= 8
    assert {"model.fc Linear", "clip_grad_norm_()", "SGD.step()"} < set(picture.titles)


def test_a_loop_that_logs_now_and_then_is_one_frame(nb):
    nb("""model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), 0.1)
def prepare():
    return torch.rand(9, 4).mul(2).sub(1)
%immediate_on
x = prepare()
for i in range(7):
    loss = model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if i % 3 == 0:
        spread = x.std().log()""")
    picture = Picture(nb("%graph"))
    assert picture.frames == ["loop ×7 In[2], line 7 · pass 6", "model Sequential"]
    assert ["only in other passes", "6 ops, from In[2], line 13"] in picture.boxes
    assert "prepare()" in picture.titles
    explorer = nb("%explore")
    explorer._act("activate", re.search(r'id="(n\d+)"(?:(?!</g>).)*only in other', explorer.picture)[1])
    assert "pass 1<" in explorer.picture and "<h4>std(x)" in explorer.scene["details"]
    explorer._act("search", "square")
    explorer._act("turn", 1)
    assert "pass 2<" in explorer.picture and "<h4>square" in explorer.scene["details"]


def test_a_step_by_hand_has_a_box_for_each_chore_and_shows_what_it_carries(nb):
    nb("""U, V = parameters = [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
h = torch.zeros(2, 4)
%immediate_on
for x in torch.randn(4, 2, 4):
    h = (x @ U + h.detach() @ V).tanh()
    loss = h.mean()
    for p in parameters:
        p.grad = None
    loss.backward()
    for p in parameters:
        p.data += -0.1 * p.grad  # downhill""")
    picture = Picture(nb("%graph --step"))
    assert picture.frames == []
    assert {arrow for arrow in picture.arrows if "×2" in str(arrow) or arrow[2] == "carried"} == {
        ("p.grad = None ×2", "loss.backward()", "gradient"),
        ("loss.backward()", "p.data += -0.1 * p.grad ×2", "gradient"),
        ("h = tanh", "h from the step before", "carried"),
    }


def test_averaging_stands_between_the_backward_pass_and_the_update(trained):
    step = nbkit.get_graph(step=-1)
    arrows = Picture(nbkit.Graph(averaged(step._program, Workers()), step._trace)).arrows
    assert {arrow for arrow in arrows if "all_reduce" in str(arrow)} == {
        ("loss.backward()", "all_reduce: 27 gradients", "gradient"),
        ("all_reduce: 27 gradients", "SGD.step()", "gradient"),
    }


def test_an_address_means_one_call_and_the_option_means_all(nb):
    nb("layer = nn.Linear(9, 9)\n%immediate_on\ny = layer(layer(torch.ones(9)).relu())")
    assert Picture(nb("%graph layer")).titles.count("layer Linear") == 1
    assert Picture(nb("%graph --module layer")).titles.count("layer Linear") == 2


def test_the_gradients_path_goes_through_plumbing():
    graph = nbkit.trace(nn.Sequential(nn.Linear(9, 9), nn.Flatten(0), nn.Tanh()), torch.zeros(1, 9))
    assert graph.to_dot(plumbing=False, backward=True).source.count("dir=both") == 1


def test_a_result_that_was_overwritten_through_a_view_says_so(nb):
    nb("%immediate_on\ndoubled = torch.ones(2) * 2\nbefore = doubled.sum()")
    nb("first = doubled[:1]\nfirst.zero_()\ntotal = doubled.sum()")
    for target in ("total", "before"):
        assert Picture(nb(f"%graph {target}")).boxes[1][1] in ("now [0, 2]", "[2, 2]")


def test_a_call_keeps_its_dim_and_loses_its_defaults():
    graph = nbkit.trace(lambda many_images: many_images.sum(dim=1, keepdim=True).norm(), torch.ones(9, 9))
    assert Picture(graph).titles[1:] == ["sum(many_images, dim=1)", "output = norm"]
    # Torch wraps a built-in for this one, which has no signature to ask.
    assert Picture(nbkit.trace(lambda x: x**2, torch.ones(9))).titles[1] == "output = x ** 2"


def test_a_function_that_a_framework_calls_to_train_is_one_pass(nb):
    nb("""model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), 0.1)
def training_step(x):
    opt.zero_grad()
    model(model(model(x))).mean().backward()
    opt.step()
import timeit
%immediate_on
timeit.timeit(lambda: training_step(torch.ones(4)), number=5)""")
    picture = Picture(nb("%graph"))
    assert picture.frames[0].startswith("loop ×5") and picture.frames[1] == "training_step()"
