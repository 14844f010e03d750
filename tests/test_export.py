"""`to_python` and `to_fx`, judged by eager torch."""

import ast
import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nbkit


def build(source):
    namespace = {}
    exec(source, namespace)
    return namespace["Model"](source.weights)


@pytest.fixture(params=["to_python", "to_fx"])
def export(request):
    """Turns a graph into a module, each way."""
    return (lambda graph: build(graph.to_python())) if request.param == "to_python" else nbkit.Graph.to_fx


def batch(*shape):
    return nbkit.feed("x", torch.randn(shape), dynamic={0: "batch"})


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def write_through_views(x):
    y = x.clone()
    y[:, 1::2] = -y[..., None, 0]
    y.T[0] += 1
    y.data = y.data * 2
    return y


FUNCTIONS = {
    "operators": lambda x: (1 - x) / (2 / (x.abs() + 1)) @ -x.T + (-2) ** (x > 0).long().sum() % 3,
    "masks": lambda x: x.masked_fill(~(x > 0) & (x != 1) | (x <= -1), float("-inf")).clamp(min=-9),
    "not a number": lambda x: torch.where(x > 0, x, float("nan")).nan_to_num(-0.0) * (1 - 2j),
    "views": write_through_views,
    "several results": lambda x: {"top": x.topk(2).values, "parts": list(x.chunk(2, 1)), "note": None},
    "free size": lambda x: x.view(x.size(0) * 2, -1) / x.size(0) ** 0.5 + (-2) ** x.size(0),
    "types": lambda x: x.type(torch.LongTensor).to(float).to("cpu", memory_format=torch.contiguous_format),
    "numpy": lambda x: x[:, np.array([2, 0])] * np.float32(2) + torch.from_numpy(np.arange(2.0)).add_(1),
    "random": lambda x: F.dropout(x, 0.5) + torch.randn_like(x),
    "submodules of torch": lambda x: torch.linalg.vector_norm(torch.fft.rfft(x)) + torch.special.expit(x),
    "aten": lambda x: torch.ops.aten.add.Tensor(x, torch.ops.aten.relu(x), alpha=2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_export_computes_what_eager_does_at_another_size(name, mode, export):
    module = export(nbkit.trace(FUNCTIONS[name], batch(3, 4), mode=mode))
    for seed in (1, 2):
        fresh = torch.randn(5, 4)
        torch.manual_seed(seed)
        expected = FUNCTIONS[name](fresh)
        torch.manual_seed(seed)
        assert_close(module(fresh), expected)


def test_gpt2(mode, export):
    model = gpt2()
    module = export(nbkit.trace(model, torch.randint(50, (2, 7)), mode=mode))
    fresh = torch.randint(50, (2, 7))
    assert_close(module(fresh)["logits"], model(fresh).logits)
    assert len(list(module.parameters())) == len(list(model.parameters()))


def test_torch_export_accepts_gpt2_with_a_free_batch():
    model = gpt2()
    ids = nbkit.feed("ids", torch.randint(50, (2, 7)), dynamic={0: "batch"})
    module = nbkit.trace(lambda ids: model(ids).logits, ids).to_fx()
    exported = torch.export.export(module, (ids,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    fresh = torch.randint(50, (5, 7))
    assert_close(exported.module()(fresh), model(fresh).logits)


def test_the_way_on_to_onnx(tmp_path):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x, fresh = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), batch(3, 4), torch.randn(5, 4)
    module = nbkit.trace(lambda x: model(x).view(x.size(0), 2, 4), x).to_fx()
    torch.onnx.export(module.eval(), (x,), tmp_path / "model.onnx", dynamic_shapes=({0: "batch"},))
    (result,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": fresh.numpy()})
    assert_close(torch.from_numpy(result), model(fresh).view(5, 2, 4))


def test_the_source_has_the_users_names_and_lines(nb):
    nb("x, w = torch.randn(2, 3), nn.Parameter(torch.randn(3, 3))\n%immediate_on --i-know")
    nb("h = torch.relu(x @ w)\nloss = F.softmax(h - 1, dim=1).mean()")
    assert nb("nbkit.get_graph('loss').to_python()").partition("class Model")[2].splitlines()[1:] == [
        "    def __init__(self, weights):",
        "        super().__init__()",
        "        self.w = torch.nn.Parameter(weights['w'].clone())",
        "",
        "    def forward(self, x):",
        "        # x: float32 (2, 3)",
        "        # In[3], line 1: h = torch.relu(x @ w)",
        "        h = torch.relu(x @ self.w)",
        "        # In[3], line 2: loss = F.softmax(h - 1, dim=1).mean()",
        "        loss = F.softmax(h - 1, dim=1).mean()",
        "        return loss",
    ]


def test_the_source_and_its_weights_work_in_a_process_without_nbkit(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 2)).eval()
    graph = nbkit.trace(model, torch.randn(3, 4))
    nn.init.normal_(model[0].weight)
    source, x = graph.to_python(), torch.randn(3, 4)
    (tmp_path / "exported.py").write_text(source, "utf-8")
    torch.save(source.weights, tmp_path / "weights.pt")
    torch.save((x, model(x)), tmp_path / "case.pt")
    script = """
import sys, torch
from exported import Model
x, expected = torch.load("case.pt")
torch.testing.assert_close(Model(torch.load("weights.pt"))(x), expected)
assert "nbkit" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_module_with_weights_cannot_be_made_without_them():
    namespace = {}
    exec(nbkit.trace(nn.Linear(2, 2), torch.ones(2)).to_python(), namespace)
    with pytest.raises(TypeError, match="weights"):
        namespace["Model"]()


def test_a_model_from_graph_mode_is_initialised_and_its_placeholders_are_checked(nb, export):
    nb("%immediate_off")
    nb("x = nbkit.placeholder('x', ('batch', 4))\ny = nbkit.placeholder('y', ('batch', 2))")
    nb("model = nn.Linear(4, 2)\nloss = (model(x) - y).square().mean()")
    nb("%mode off")
    module, x, y = export(nbkit.get_graph("loss")), torch.randn(5, 4), torch.randn(5, 2)
    assert_close(module(x, y), (nb["model"](x) - y).square().mean())
    with pytest.raises(RuntimeError, match="The free size `batch` of `y`"):
        module(x, y[:1])
    with pytest.raises(RuntimeError, match="The dtype of `y`"):
        module(x, y.double())


@pytest.mark.parametrize(
    "make_schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]),
        lambda optimizer: torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2),
    ],
)
def test_python_source_goes_on_training_from_the_current_state(make_schedule, mode):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    schedule = make_schedule(optimizer)

    def step(x):
        loss = model(x).exp().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        model[1].zero_grad()
        return loss

    graph = nbkit.trace(step, torch.randn(5, 4), mode=mode)
    step(torch.randn(5, 4))
    module = build(graph.to_python())
    for x in torch.randn(4, 5, 4):
        assert_close(module(x), step(x))
    with pytest.raises(nbkit.Refusal, match=r"optimizer.step\(\)\n.*no place for this `Adam`.*for_eval"):
        graph.to_fx()


def mixed(layer, x):
    with torch.no_grad():
        frozen = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        low = layer(x)
    return frozen, low, layer(x)


def test_regions_are_kept(mode, export):
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    results = export(nbkit.trace(lambda x: mixed(layer, x), torch.zeros(3, 4), mode=mode))(x)
    assert_close(results, mixed(layer, x), rtol=0, atol=0)
    assert [result.requires_grad for result in results] == [False, True, True]


def test_torch_export_keeps_regions():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    exported = torch.export.export(nbkit.trace(lambda x: mixed(layer, x), x).to_fx(), (x,))
    assert_close(exported.module()(x), mixed(layer, x))


def branch(x):
    with torch.no_grad():
        if x.sum() > 0:
            x = x * 2
    return x + 1


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize(
    "function",
    [branch, lambda x: x * x.max().item(), lambda x: x * x.tolist()[0], lambda x: np.exp(x) * 2],
)
def test_a_guard_on_a_value_raises_and_names_its_line(function, export):
    module = export(nbkit.trace(function, torch.ones(3)))
    assert_close(module(torch.ones(3)), function(torch.ones(3)))
    with pytest.raises(RuntimeError, match=r"value read at test_export.py, line \d+"):
        module(-torch.ones(3))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("function", [lambda x: x / len(x), lambda x: sum(x.unbind())])
def test_a_size_that_python_used_is_checked(function, export):
    module = export(nbkit.trace(function, torch.ones(3)))
    with pytest.raises((RuntimeError, ValueError), match=r"when recorded|too many values"):
        module(torch.ones(4))


def test_fx_guards_survive_passes_pickling_and_torch_export():
    module = nbkit.trace(lambda x: x * 2 if x.sum() > 0 else x, torch.ones(3)).to_fx()
    module.graph.eliminate_dead_code()
    module.recompile()
    torch.save(module, buffer := io.BytesIO())
    unpickled = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    exported = torch.export.export(module, (torch.ones(3),)).module()
    for variant in (module, copy.deepcopy(module), unpickled, exported):
        assert_close(variant(torch.ones(3)), torch.full((3,), 2.0))
        with pytest.raises(RuntimeError, match="when recorded"):
            variant(-torch.ones(3))


def test_the_tensor_constructor_on_a_tensor(export):
    graph, x = nbkit.trace(lambda x: torch.Tensor(x * 2) + 1, torch.zeros(3)), torch.randn(3)
    assert_close(export(graph)(x), x * 2 + 1)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2


def test_the_users_python_is_refused_with_its_line(mode, export):
    graph = nbkit.trace(lambda x: Double.apply(x) + 1, torch.ones(3), mode=mode)
    with pytest.raises(
        nbkit.Refusal, match=r"(?s)test_export.py, line \d+.*Double.apply\(x\).*Python of its own"
    ):
        export(graph)


def test_a_simplified_graph(export):
    def function(x):
        return x.sin() * x.sin(), torch.ones(2).exp()

    module, x = export(nbkit.trace(function, torch.zeros(2)).simplify()), torch.randn(2)
    module(x)[1].zero_()
    assert_close(module(x), function(x))


def test_an_input_made_from_an_argument_out_of_sight_is_refused(export):
    graph = nbkit.trace(lambda x: next(iter(torch.utils.data.DataLoader(x, 2))) * 2, torch.ones(4))
    with pytest.raises(nbkit.Refusal, match="made from an argument by a loader"):
        export(graph)


def test_a_caught_error_is_refused(export):
    def forgiving(x):
        try:
            return x.view(2, 2)
        except RuntimeError:
            return x + 1

    with pytest.raises(nbkit.Refusal, match="caught an error"):
        export(nbkit.trace(forgiving, torch.ones(3)))


@pytest.mark.parametrize(
    "name",
    ["x): pass\nboom()\ndef f(x", "'''\"\"\"\rboom()", "torch", "self", "class", "check", "inf", "__x", "θ"],
)
def test_names_and_source_text_never_become_code(name, nb, export):
    nb["name"] = name
    nb("model = nn.Sequential()\nmodel.add_module(name, nn.Identity())\nmodel.append(nn.Linear(2, 2))")
    nb("model[1].register_buffer(name + '!', torch.ones(2))\n%immediate_on --i-know")
    nb("x = nbkit.feed(name, torch.ones(2))\nz = model(x / len(x)) * next(model.buffers())  # ''' \f boom()")
    nb("out = torch.clamp(z, max=float('inf'))")
    nb("%mode off")
    graph = nbkit.get_graph("out")
    assert_close(export(graph)(torch.ones(2)), nb["out"])
    calls = [node for node in ast.walk(ast.parse(graph.to_python())) if isinstance(node, ast.Call)]
    assert "boom" not in {ast.unparse(call.func) for call in calls}
