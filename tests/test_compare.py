"""`nbkit.compare`: it finds the one thing that was changed, and lets all that is harmless pass."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nbkit


def compare(reference, port, *inputs, mode="immediate"):
    report = nbkit.compare(nbkit.trace(reference, *inputs, mode=mode), nbkit.trace(port, *inputs, mode=mode))
    assert len(str(report).splitlines()) <= 30
    return report


def said(report):
    return " ".join(str(report).split())


def line(report):
    return report.node.source.text.strip()


def mlp(*middle):
    ref = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), *middle, nn.Linear(16, 4))
    return ref, copy.deepcopy(ref), torch.randn(32, 16)


def compare_models(ref, port, x, **options):
    return compare(lambda x: ref(x), lambda x: port(x), x, **options)


def test_an_all_clear_says_what_was_checked(mode):
    report = compare_models(*mlp(), mode=mode)
    assert report.node is None
    assert said(report) == (
        "`b` agrees with `a` exactly Checked: 1 result, and the gradients of 6 weights and inputs. "
        "`a` also computes 4 of the 4 values in `b`. Not checked: other inputs."
    )


def test_a_slip_late_in_a_rewrite_is_within_the_ops_that_the_report_names():
    def distances(x, y):
        return (x[:, None] - y).square().sum(2)

    def expanded(x, y):
        products = x @ y.T
        total = x.square().sum(1, keepdim=True) + y.square().sum(1) + 2 * products
        return total

    report = compare(distances, expanded, torch.randn(5, 4), torch.randn(6, 4))
    assert line(report) == "products = x @ y.T"
    assert "the mistake is in one of the ops from here to `total` (add)" in said(report)


def test_what_only_a_guard_needs_is_not_compared(nb):
    nb["ref"], nb["port"], nb["x"] = mlp()
    nb("%immediate_on\nwant = ref(x)\nif want.isfinite().all():\n    got = port(x)")
    assert said(nbkit.compare("want", "got")).startswith("`got` agrees with `want` exactly")


@pytest.mark.parametrize("eps", [1e-2, 1e-6])
def test_another_argument_is_named_even_if_its_effect_is_small(mode, eps):
    ref, port, x = mlp()
    port[1].eps = eps
    report = compare_models(ref, port, x, mode=mode)
    assert report.node.module == "port.1" and f"`eps` is 1e-05 against {eps}" in said(report)
    assert "ref(x)" in str(report) and "port(x)" in str(report) and "<img" in report._repr_html_()


@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda w: w[3, 5].add_(0.01), "They differ by"), (lambda w: w.copy_(w.T.clone()), "transposed")],
)
def test_another_weight_is_blamed_on_the_layer_that_uses_it(change, words):
    ref, port, x = mlp(nn.Linear(16, 16))
    change(port[3].weight.data)
    report = compare_models(ref, port, x)
    assert report.node.module == "port.3" and "`port.3.weight`" in said(report) and words in said(report)


def test_another_weight_is_seen_where_the_ops_do_not_line_up():
    ref, port = nn.Linear(8, 8), nn.Linear(8, 8)
    port.bias = ref.bias
    report = compare(lambda x: ref(x), lambda x: x @ port.weight.T + port.bias, torch.randn(4, 8))
    assert "another weight" in said(report) and "`port.weight`" in said(report)


def test_another_input_is_named_and_a_feed_goes_to_both():
    ref, port, x = mlp()
    a, b = nbkit.trace(lambda x: ref(x), x), nbkit.trace(lambda x: port(x), x + 1)
    report = nbkit.compare(a, b)
    assert report.node.name == "x" and "another input" in said(report)
    assert nbkit.compare(a, b, {"x": torch.randn(5, 16)}).node is None
    with pytest.raises(nbkit.Refusal, match="`z`"):
        nbkit.compare(a, b, {"z": x})


def test_one_wrong_element_among_a_million_is_found():
    def spoil(x):
        y = x * 2
        y[777, 333] = 0
        return y.sin()

    assert line(compare(lambda x: (x * 2).sin(), spoil, torch.ones(1000, 1000))) == "y[777, 333] = 0"


@pytest.mark.parametrize(
    ("port", "op", "words"),
    [
        (lambda x: (x * 2).tanh().sum(1), "tanh", "`relu`"),
        (lambda x: (x * 2).sum(1), "sum", "`relu`"),
        (lambda x: (x * 2).relu().sum(0), "sum", "`dim` is 1 against 0"),
        (lambda x: (x * 2).T.relu().sum(1), "T", "another op"),
        (lambda x: (x * 2).relu(), "relu", "`b` ends here"),
        (lambda x: (x * 2).relu().sum(1).neg(), "neg", "`a` ends here"),
        (lambda x: (x * 2).relu().sum(1, keepdim=True), "sum", "`keepdim`"),
        (lambda x: (x * 2).relu().sum(1)[:, None], "getitem", "(6,) in `a` against (6, 1)"),
        (lambda x: (x * 2).long().relu().sum(1), "long", "float32 in `a` against int64"),
    ],
)
def test_an_op_that_is_changed_added_or_left_out(port, op, words):
    report = compare(lambda x: (x * 2).relu().sum(1), port, torch.randn(6, 6))
    assert report.node.op == op and words in said(report)


class Block(nn.Module):
    def __init__(self, by_hand=False, dropout=0.0):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.by_hand, self.dropout, self.scale = by_hand, dropout, 1 / math.sqrt(8)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).view(2, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        if self.by_hand:
            scores = q @ k.mT * self.scale + mask
            mixed = F.dropout(scores.softmax(-1), self.dropout) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout)
        return x + self.out(mixed.transpose(1, 2).reshape(2, 6, 16))


class Stack(nn.ModuleList):
    def forward(self, x):
        mask = torch.full((6, 6), -1e9).triu(1).to(x.dtype)
        for block in self:
            x = block(x, mask)
        return x


def stacks(by_hand=(False, True), dropout=0.0):
    ref, port = (Stack(Block(each, dropout) for _ in range(4)) for each in by_hand)
    port.load_state_dict(ref.state_dict())
    return ref, port, torch.randn(2, 6, 16)


@pytest.mark.parametrize("by_hand", [(False, True), (True, False), (True, True)])
def test_attention_written_out_agrees_until_one_block_is_wrong(by_hand):
    ref, port, x = stacks(by_hand)
    assert compare_models(ref, port, x).node is None
    (port if by_hand[1] else ref)[2].scale = 1.0
    assert compare_models(ref, port, x).node.module == "port.2"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("by_hand", [(False, False), (False, True)])
def test_rounding_is_told_apart_from_a_mistake(dtype, by_hand):
    ref, port, x = stacks(by_hand)
    port.to(dtype)
    report = compare(lambda x: ref(x), lambda x: port(x.to(dtype)), x)
    assert report.node is None and "rounding" in said(report)
    port[1].norm.eps = 0.5
    assert compare(lambda x: ref(x), lambda x: port(x.to(dtype)), x).node.module == "port.1.norm"


def test_an_overflow_is_no_rounding():
    report = compare(lambda x: (x * 20).exp().log(), lambda x: (x.half() * 20).exp().log(), torch.rand(64))
    assert report.node.op == "exp" and "In float16 it is not finite" in said(report)


def test_the_same_nans_agree():
    assert compare(torch.log, lambda x: x.log() * 1, torch.tensor([-1.0, 0.0, 2.0])).node is None


def test_dropout_is_never_the_false_culprit(mode):
    ref, port, x = mlp(nn.Dropout(0.5), nn.Linear(16, 16))
    assert compare_models(ref, port, x, mode=mode).node is None
    port[4].bias.data += 1
    assert compare_models(ref, port, x, mode=mode).node.module == "port.4"
    assert compare_models(*stacks(dropout=0.2), mode=mode).node is None


def test_dropout_in_another_layout_or_written_out_is_not_blamed_either():
    x = torch.randn(8, 8)
    report = compare(lambda x: F.dropout(x).sin(), lambda x: F.dropout(x.T.contiguous()).T.sin(), x)
    assert report.node is None and "switched off" in said(report)
    assert (
        compare(lambda x: F.dropout(x).sin(), lambda x: F.dropout(x.T.contiguous()).T.cos(), x).node.op
        == "cos"
    )
    report = compare(lambda x: F.dropout(x), lambda x: x * (torch.rand_like(x) > 0.5) * 2, x)
    assert report.node is None and "cannot be compared" in said(report)


@pytest.mark.parametrize(
    ("port", "words"),
    [
        (lambda x: F.dropout(x.exp(), 0.1), "`p` is 0.5 against 0.1"),
        (lambda x: F.dropout(x.exp(), training=False), "`training` is True against False"),
        (lambda x: F.dropout(x).exp(), "another op"),
    ],
)
def test_dropout_can_be_the_true_culprit(port, words):
    report = compare(lambda x: F.dropout(x.exp()).sin(), lambda x: port(x).sin(), torch.randn(8, 8))
    assert report.node.op == "dropout" and words in said(report)


def test_noise_in_a_call_is_shared_but_data_that_was_drawn_twice_differs():
    assert compare(*[lambda x: x + torch.randn_like(x)] * 2, torch.ones(4)).node is None
    with nbkit.mode("immediate"):
        want = torch.randn(4).exp()
        got = torch.randn(4).exp()
    assert "other random numbers" in said(nbkit.compare(want, got))


class WrongSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def hooked(h):
    squared = h * h
    squared.register_hook(lambda gradient: gradient * 2)
    return squared


@pytest.mark.parametrize(
    ("square", "op", "words"),
    [
        (lambda h: h * h.detach(), "detach", "passes no gradient back"),
        (lambda h: h.data * h.data, "data", "passes no gradient back"),
        (torch.no_grad()(lambda h: h * h), "mul", "`no_grad`"),
        (WrongSquare.apply, "WrongSquare.apply", "its own `backward`"),
        (hooked, "mul", "a hook"),
    ],
)
def test_values_agree_and_gradients_do_not(square, op, words):
    first, last = nn.Linear(8, 8), nn.Linear(8, 2)
    report = compare(lambda x: last(first(x).square()), lambda x: last(square(first(x))), torch.randn(4, 8))
    assert report.node.op == op and words in said(report)
    assert "The values agree" in said(report) and "`first.weight`" in said(report)


def test_a_frozen_weight_is_named():
    ref, port, x = mlp()
    port[1].requires_grad_(False)
    report = compare_models(ref, port, x)
    assert report.node.module == "port.1" and "does not require grad" in said(report)


def test_a_gradient_that_is_zero_but_for_rounding_is_no_difference():
    layer = nn.Linear(8, 8)

    def by_hand(x):
        h = layer(x)
        return (h - h.mean(0)) / (h.var(0, unbiased=False) + 1e-5).sqrt()

    assert (
        compare(lambda x: F.batch_norm(layer(x), None, None, training=True), by_hand, torch.randn(64, 8)).node
        is None
    )


def step_of(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), **options)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def test_two_training_steps_are_compared_by_what_they_leave_and_nothing_changes():
    ref, port, x = mlp(nn.BatchNorm1d(16), nn.Dropout())
    start = copy.deepcopy(ref.state_dict())

    def steps(rate):
        graphs = nbkit.trace(step_of(ref, lr=0.1), x), nbkit.trace(step_of(port, lr=rate), x)
        for model in (ref, port):
            model.load_state_dict(start)
        before = copy.deepcopy(([p.grad for p in port.parameters()], start, torch.get_rng_state()))
        report = nbkit.compare(*graphs)
        assert_close(([p.grad for p in port.parameters()], port.state_dict(), torch.get_rng_state()), before)
        return report

    assert steps(0.1).node is None
    assert "`lr` is 0.1 against 0.2" in said(steps(0.2))
    port[3].momentum = 0.5
    assert "`momentum` is 0.1 against 0.5" in said(steps(0.1))


def test_one_model_before_and_after_its_weight_changed():
    model, _, x = mlp()
    before = nbkit.trace(lambda x: model(x), x)
    model[3].weight.data *= 2
    report = nbkit.compare(before, nbkit.trace(lambda x: model(x), x))
    assert report.node.module == "model.3" and "As recorded" in said(report)


def test_what_is_no_graph_is_named():
    with pytest.raises(TypeError, match=r"got a Linear\. Record a call"):
        nbkit.compare(nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.raises(nbkit.Refusal, match="not in the recording"):
        nbkit.compare(torch.ones(1), torch.ones(1))


# A statement, the same thing in other words, and a mistake. Every value is 6 x 6.
STATEMENTS = [
    ("{a} + {b}.cos()", "{b}.cos() - (-{a})", "{a} * {b}.cos()"),
    ("({a} * {b}).tanh()", "2 * (2 * {a} * {b}).sigmoid() - 1", "({a} * {b}).sin()"),
    ("F.linear({a}, w)", "{a} @ w.T", "F.linear({a}, other)"),
    ("{a} @ {b} / 3", "torch.einsum('ij,jk->ik', {a}, {b} / 3)", "{a}.T @ {b} / 3"),
    ("{a}.softmax(-1) * 6", "{a}.log_softmax(-1).exp() * 6", "{a}.softmax(0) * 6"),
    ("F.layer_norm({a}, (6,), eps=0.1)", "F.group_norm({a}, 1, eps=0.1)", "F.layer_norm({a}, (6,), eps=0.2)"),
    ("F.silu({a})", "{a} * {a}.sigmoid()", "F.gelu({a})"),
    ("F.dropout({a}, 0.2) + {b}", "{b} + F.dropout({a}, 0.2)", "F.dropout({a}, 0.4) + {b}"),
    ("{a}.clone().mul_(0.5)", "{a} / 2", "{a}.clone().mul_(0.51)"),
    ("{a} - {b}.mean(0)", "{a} - {b}.sum(0) / 6", "{a} - {b}.mean(1)"),
    ("{a}.flip(0)", "{a}[[5, 4, 3, 2, 1, 0]]", "{a}.flip(1)"),
]


def random_program(seed):
    """A reference, a rewrite of it, that rewrite with one mistake, and the line of the mistake."""
    chance = random.Random(seed)
    length = chance.randint(3, 12)
    planted = chance.randrange(length)
    programs = [["def f(v0, w, other):"] for _ in range(3)]
    for at in range(length):
        right, rewritten, wrong = chance.choice(STATEMENTS)
        rewritten = chance.choice([right, rewritten])
        names = {"a": f"v{at}", "b": f"v{chance.randint(0, max(at - 1, 0))}"}
        for lines, text in zip(programs, (right, rewritten, wrong if at == planted else rewritten)):
            lines.append(f"    v{at + 1} = {text.format(**names)}")
    return ["\n".join([*lines, f"    return v{length}"]) for lines in programs], planted + 2


@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in (0, 20, 40)])
def test_one_change_planted_in_a_random_program_is_found(seeds):
    for seed in seeds:
        sources, planted = random_program(seed)
        torch.manual_seed(seed)
        inputs = torch.randn(6, 6), nn.Parameter(torch.randn(6, 6) / 2), nn.Parameter(torch.randn(6, 6) / 2)
        graphs, results = [], []
        for source in sources:
            exec(source, names := {"torch": torch, "F": F})
            graphs.append(nbkit.trace(names["f"], *inputs))
            torch.manual_seed(seed)
            results.append(names["f"](*inputs))
        harmless, report = nbkit.compare(graphs[0], graphs[1]), nbkit.compare(graphs[0], graphs[2])
        assert harmless.node is None, f"{seed}\n{sources[0]}\n{sources[1]}\n{harmless}"
        # A later op can undo a mistake, so torch says whether there is one to find.
        if not torch.allclose(results[0], results[2], rtol=1e-4, atol=1e-4):
            assert report.node and report.node.source.line == planted, (
                f"{seed}\n{sources[0]}\n{sources[2]}\n{report}"
            )


def test_the_magic_takes_names_graphs_and_a_feed(nb):
    nb("x = torch.ones(4)\n%immediate_on --i-know\nwant = x.relu()\ngot = x.abs()")
    assert nb("%compare want got").node is None
    report = nb("%compare want got x=-x")
    assert str(report).startswith(
        "`got` departs from `want` at `got` (abs): another op\n\n"
        "  want  In[2], line 3  want = x.relu()\n"
        "                              ^^^^^^^^\n"
        "  got   In[2], line 4  got = x.abs()\n"
    )
    nb("old, new = nbkit.trace(torch.sin, x), nbkit.trace(torch.cos, x)")
    assert "`new` departs from `old`" in str(nb("%compare old new"))
