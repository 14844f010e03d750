"""The magics and cells, through a real IPython shell."""

import gc
import weakref

import pytest
import torch
from IPython.core.error import UsageError
from torch.testing import assert_close

import nbkit


def ops(graph=None):
    return [node.op for node in (graph or nbkit.get_graph()).nodes if node.op not in ("input", "parameter")]


def torch_as_it_is():
    owners = [torch, torch.random, torch.cuda, torch.overrides, torch.nn.init, torch.Tensor, torch.nn.Module]
    owners += [torch.nn.Parameter, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]
    owners += [*torch.autograd.Function.__mro__[:2], torch.utils.hooks.RemovableHandle]
    patched = [v for owner in owners for v in vars(owner).values() if callable(v) or isinstance(v, property)]
    return [id(item) for item in patched], torch._C._len_torch_function_stack()


def test_modes_switch_midway_on_one_recording(nb, capsys):
    nb("x = torch.tensor([1.0, 2.0])")
    nb("%immediate_on\na = x * 2")
    nb("%immediate_off\nb = a + 1")
    nb("%immediate_on\nc = b * b")
    assert capsys.readouterr().out.count("Immediate mode:") == 1
    assert nb["c"].tolist() == [9, 25]
    assert nb("%replay c x=x * 0 + torch.full((2,), fill_value=3.0)").tolist() == [49, 49]
    assert nb["c"].tolist() == [9, 25]
    assert ops() == ["mul", "add", "mul"]
    nb("%immediate_on --fresh")
    assert ops() == []


def test_nothing_of_ours_is_left_in_mode_off_or_between_cells(nb):
    nb("torch.optim.SGD(nn.Linear(1, 1).parameters()).step()")
    before = torch_as_it_is()
    nb["state"] = torch_as_it_is
    assert nb("%immediate_on\nstate()") != before
    assert torch_as_it_is() == before
    assert nb("%mode off\nstate()") == before
    assert nb("%immediate_off\n%reload_ext nbkit\nstate()") == before
    assert nb("%immediate_on\n%unload_ext nbkit\nstate()") == before
    assert not nb.run("%graph").success


@pytest.mark.parametrize(
    "magic", "immediate_on immediate_off mode workspace graph explore replay why".split()
)
def test_each_magic_has_help_and_rejects_bad_arguments(nb, magic):
    assert f"%{magic}" in nb.shell.find_line_magic(magic).__doc__
    with pytest.raises(UsageError):
        nb(f"%{magic} --nonsense")


@pytest.mark.parametrize(
    "line", ["%mode eager", "%replay y x=", "%replay x=1 x=2", "%%mode\n1", "%workspace 'a"]
)
def test_bad_arguments_are_usage_errors(nb, line):
    with pytest.raises(UsageError):
        nb(line)


def test_a_cell_in_another_mode_passes_on_its_error_and_restores_the_mode(nb):
    nb("%immediate_on")
    nb("%%mode graph\ny = torch.ones(2)\ntext = repr(y)")
    assert "not computed" in nb["text"]
    source = nbkit.get_graph().nodes[0].source
    assert (source.cell, source.line, source.text) == (3, 2, "y = torch.ones(2)")
    assert isinstance(nb.run("%%mode off\n1 / 0").error_in_exec, ZeroDivisionError)
    assert nbkit.get_mode() == "immediate"


@pytest.mark.parametrize(
    "trouble",
    [
        "raise KeyboardInterrupt",
        "def (",
        "",
        "torch.ones(2) @ torch.ones(3)",
        "import asyncio\nawait asyncio.sleep(0)",
    ],
)
def test_the_mode_survives(nb, mode, trouble):
    nb(f"%mode {mode}")
    nb.run(trouble)
    nb("y = torch.ones(2) + 1")
    assert nbkit.get_mode() == mode
    assert nb("%replay y").tolist() == [2, 2]
    assert nbkit.get_graph("y").nodes[0].source.cell == nb.shell.execution_count - 2


def test_a_failure_inside_nbkit_leaves_the_result_alone(nb, monkeypatch):
    monkeypatch.setattr("nbkit.record.shortcut.WAYS", {})
    nb("%immediate_on\nx = torch.ones(2)")
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="could not record `mul_`"):
        patch.setattr("nbkit.observe.watch.Watch.saw", lambda *args: 1 / 0)
        nb("x.mul_(3);")
    assert nb("x + 1").tolist() == [4, 4]
    with pytest.raises(nbkit.Refusal, match="nbkit failed to record it"):
        nb("%replay")


@pytest.mark.parametrize("magic", ["%%time\n", "%%capture\n", "%time "])
def test_code_under_another_magic_knows_its_cell_and_text(nb, magic):
    nb("%immediate_on")
    nb(f"{magic}y = torch.ones(2).exp()")
    node = nbkit.get_graph().nodes[-1]
    assert (node.name, node.source.cell, node.source.text) == ("y", 3, "y = torch.ones(2).exp()")


def test_a_node_knows_where_it_came_from_after_its_cell_is_edited(nb, mode):
    block = "class Block(nn.Module):\n    def forward(self, é):\n        scores = é @ é.T + 1\n        return scores"
    nb(block, "a")
    nb(f"%mode {mode}\nmodel = nn.Sequential(Block())\ny = model(torch.ones(2, 3)) * 2", "b")
    nb("Block = None", "a")
    product, total = nbkit.get_graph().nodes[2:4]
    assert (total.op, total.name, total.module, total.shape, total.dtype) == (
        "add",
        "scores",
        "model.0",
        (2, 2),
        torch.float32,
    )
    own = [(frame.cell, frame.line) for frame in product.stack if not frame.library]
    assert own == [(3, 3), (2, 3)]
    assert product.source.text[slice(*product.source.columns)] == "é @ é.T"


def test_names_are_the_users_variables(nb, mode):
    nb(f"%mode {mode}\ndef twice(t):\n    inner = t * 2\n    return inner + 0")
    nb("x = torch.ones(2)\nh = twice(x)\nh = twice(h)\nlow, high = h.aminmax()\nsame = high")
    assert [node.name for node in nbkit.get_graph().nodes] == ["x", "inner", "h", "inner", "h", "low"]
    assert nbkit.workspace().names() == ["x", "h", "low", "high", "same"]
    assert nbkit.fetch("h").tolist() == [4, 4]
    assert nb("%replay inner x=[2, 3]").tolist() == [8, 12]


def test_an_ambiguous_name_is_refused_with_its_candidates(nb):
    nb("class B(nn.Module):\n    def forward(self, t):\n        h = t + 1\n        return h * 2")
    nb("net = nn.Sequential(B(), B())\nbatches = [torch.ones(1), torch.zeros(1)]")
    nb("%immediate_on\nfor x in batches:\n    y = net(x)")
    with pytest.raises(nbkit.Refusal, match=r"`net\.0\.h`, `net\.1\.h`"):
        nb("%replay h")
    with pytest.raises(nbkit.Refusal, match="2 inputs have it"):
        nb("%replay x=torch.ones(1)")
    assert nb("%replay net.0.h x=torch.ones(1)").item() == 2


def test_running_a_cell_again_replaces_its_nodes_and_updates(nb, mode):
    nb(f"%mode {mode}\nw = torch.ones(2, requires_grad=True)\nopt = torch.optim.SGD([w], 0.25)")
    for _ in range(3):
        nb("opt.zero_grad()\nloss = w.sum()\nloss.backward()\nopt.step()")
    assert ops() == ["leaf", "zero_grad", "sum", "backward", "step"]
    before = nbkit.fetch("w").clone() if mode == "immediate" else torch.ones(2)
    nb("%replay --update")
    assert_close(nb["w"].detach(), before.detach() - 0.25)


def test_old_nodes_stay_while_a_later_value_depends_on_them(nb, mode):
    nb(f"x = torch.ones(2)\n%mode {mode}")
    nb("a = x.exp()", "first")
    nb("b = a + 1", "second")
    nb("a = x.sin()", "first")
    assert ops() == ["exp", "add", "sin"]
    nb("b = a + 1", "second")
    assert ops() == ["sin", "add"]


def test_a_model_that_a_cell_replaced_is_freed(nb):
    nb("%immediate_on")
    nb("model = nn.Linear(2, 2)\ny = model(torch.ones(2))")
    old = weakref.ref(nb["model"].weight)
    nb("model = nn.Linear(2, 2)\ny = model(torch.ones(2))")
    gc.collect()
    assert old() is None


def test_a_graph_of_some_cells_takes_the_rest_as_inputs(nb, mode):
    nb(f"%mode {mode}\na = torch.rand(2)")
    nb("b = a * 2")
    graph = nbkit.get_graph(cells=[3])
    assert [node.name for node in graph.inputs] == ["a"]
    assert_close(graph.run(fetch="b"), nb["a"] * 2)
    with pytest.raises(nbkit.Refusal, match=r"Nothing is recorded from In\[9\].*In\[2\], In\[3\]"):
        nbkit.get_graph(cells=[9])


def test_a_tensor_changed_while_off_is_read_as_it_is(nb):
    nb("%immediate_on\nh = torch.ones(2) * 2")
    nb("%%mode off\nh.mul_(5);")
    nb("y = h + 1")
    assert nb("%replay y").tolist() == [11, 11]


def test_code_that_caught_a_failure_refuses_where_it_would_not_fail(nb):
    nb("x = -torch.eye(2)\n%immediate_on")
    nb("try:\n    y = torch.linalg.cholesky(x)\nexcept RuntimeError:\n    y = x * 0")
    assert nbkit.why().node is None
    with pytest.raises(nbkit.Refusal, match="It failed when recorded"):
        nb("%replay x=torch.eye(2)")


def test_workspaces_are_apart(nb):
    nb("%immediate_on\na = torch.arange(3.0)")
    nb("%workspace other\nb = a + 1")
    assert ops() == ["add"]
    assert repr(nb("%workspace default")) == (
        "Workspace default: 1 nodes, mode immediate. Others: other.\n"
        "name  shape  dtype    summary         origin\n"
        "a     (3,)   float32  mean 1, 0 to 2  In[2], line 2: a = torch.arange(3.0)"
    )
    nb("with nbkit.workspace('other'):\n    c = b * 2")
    nb("%workspace --reset")
    assert nbkit.workspace().names() == []
    assert nbkit.workspace("other").names() == ["b", "a", "c"]


def test_the_listing(nb):
    nb(
        "%immediate_off\nx = nbkit.placeholder('x', ('batch', 3))\nfc = nn.Linear(3, 2)\ny = fc(x).softmax(dim=1)[:, 0]"
    )
    assert str(nbkit.get_graph()) == (
        "x = placeholder                       float32 (batch, 3)  # In[2], line 2\n"
        "fc.weight = parameter                 float32 (2, 3)      # In[2], line 3\n"
        "fc.bias = parameter                   float32 (2,)        # In[2], line 3\n"
        "%1 = linear(x, fc.weight, fc.bias)    float32 (batch, 2)  # In[2], line 4\n"
        "%2 = softmax(%1, dim=1)               float32 (batch, 2)  # In[2], line 4\n"
        "y = getitem(%2, (:, 0))               float32 (batch,)    # In[2], line 4"
    ).replace("    float", "  float")


def test_past_the_limit_a_whole_graph_refuses_and_names_the_loop(nb):
    nb(
        "%immediate_on\nnbkit.workspace().limit = 100\nx = torch.ones(2)\nw = torch.ones(2, requires_grad=True)"
    )
    nb("total = x * 0\nfor i in range(500):\n    last = w * i\n    total = total + 1")
    with pytest.raises(nbkit.Refusal, match=r"the loop at In\[3\], line 2"):
        nb("%replay")
    with pytest.raises(nbkit.Refusal, match=r"the loop at In\[3\], line 2"):
        nb("%replay total")
    assert nb("%replay last").tolist() == [499, 499]


STUDENT = [
    "import copy, io, matplotlib\nmatplotlib.use('Agg')\nimport matplotlib.pyplot as plt\nfrom tqdm import tqdm\n"
    "import transformers\nfrom torch.utils.data import DataLoader, TensorDataset, random_split\ntorch.manual_seed(0)",
    "data = TensorDataset(torch.randn(50, 4), torch.randint(3, (50,)))\npart, _ = random_split(data, [40, 10])\n"
    "loader = DataLoader(part, batch_size=16, shuffle=True)",
    "model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3)).to('cpu')\n"
    "opt = torch.optim.Adam(model.parameters())\nlosses = []",
    "for x, y in tqdm(loader):\n    x = x.to('cpu')\n    opt.zero_grad()\n    loss = F.cross_entropy(model(x), y)\n"
    "    loss.backward()\n    opt.step()\n    losses.append(loss.item())",
    "plt.plot(losses)\nplt.imshow(model[0].weight.detach())\nplt.close()\nbest = copy.deepcopy(model)\n"
    "file = io.BytesIO()\ntorch.save(model.state_dict(), file)\nfile.seek(0)\nbest.load_state_dict(torch.load(file))",
    "lm = transformers.GPT2Model.from_pretrained(folder)\nstates = lm(torch.tensor([[1, 2]])).last_hidden_state",
]


def test_a_student_notebook_behaves_as_it_does_without_nbkit(nb, tmp_path):
    import transformers

    transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)).save_pretrained(tmp_path)
    nb["folder"] = tmp_path
    seen = []
    for magic in ("%mode off", "%immediate_on"):
        nb(magic)
        for index in (0, 1, 2, 3, 4, 2, 3, 3, 5):
            nb(STUDENT[index])
        seen.append([nb["losses"], nb["best"].state_dict(), nb["states"], torch.get_rng_state()])
        seen[-1].append(list(nb["file"].getvalue()))
    assert_close(*seen, rtol=0, atol=0)
    assert ops(nbkit.get_graph("loss")) == ["linear", "dropout", "linear", "cross_entropy"]
    assert_close(nb("%replay states"), nb["states"])
    assert not any(
        "utils" in frame.file and "data" in frame.file for n in nbkit.get_graph().nodes for frame in n.stack
    )


def test_an_old_node_that_reads_a_gradient_keeps_its_backward_pass(nb, mode):
    nb(f"%mode {mode}\nw = torch.ones(1, requires_grad=True)")
    for _ in range(2):
        nb("(w * w).sum().backward()\nw = (w - 0.25 * w.grad).detach().requires_grad_()")
    graph = nbkit.get_graph("w")
    graph.startup.run()
    assert graph.run(fetch="w").item() == 0.25


def test_a_variable_that_is_only_logged_guards_nothing_until_a_cell_uses_it(nb):
    nb("x, log = torch.ones(2), []\n%immediate_on")
    nb("peak = x.max().item()\nlog.append(peak)\nprint(f'{peak:.1f}')\ny = x * 2")
    assert nb("%replay y x=x * 3").tolist() == [6, 6]
    nb("%time scale = peak + 1")
    nb("z = x * scale")
    with pytest.raises(nbkit.Refusal, match="peak = x"):
        nb("%replay z x=x * 3")
