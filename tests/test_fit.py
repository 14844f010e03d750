"""`get_graph(step=...)` and `Graph.fit`, as a user meets them."""

import _thread
import re
import signal
import warnings

import pytest
import torch
from torch.testing import assert_close

import nbkit

SETUP = """\
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
batches = [(torch.randn(rows, 4), torch.randint(3, (rows,))) for rows in (8, 8, 8, 8)]
"""
LOOP = """\
for i, (x, y) in enumerate(batches):
    scores = net(x)
    loss = F.cross_entropy(scores, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    hits = (scores.argmax(1) == y).sum()
"""


def record(nb, loop=LOOP, setup=""):
    nb(SETUP + setup)
    nb("%immediate_on --i-know")
    outcome = nb.run(loop)
    nb("%mode off")
    return outcome


def weights(nb):
    return [p.detach().clone() for p in nb["net"].parameters()]


def eager(nb, batches):
    """The losses and the weights that SGD would give from here, leaving the model as it is."""
    net = nb("__import__('copy').deepcopy(net)")
    opt, losses = torch.optim.SGD(net.parameters(), lr=0.1), []
    for x, y in batches:
        opt.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(net(x), y))
        losses[-1].backward()
        opt.step()
    return torch.stack(losses).detach(), list(net.parameters())


def test_a_step_has_its_batch_as_input_and_no_logging(nb):
    record(nb)
    step = nbkit.get_graph(step=-1)
    assert [node.name for node in step.inputs] == ["x", "y"]
    ops = [node.op for node in step.nodes if node.op not in ("input", "parameter")]
    assert ops == ["linear", "tanh", "linear", "cross_entropy", "zero_grad", "backward", "step"]


def test_targets_are_kept_beside_the_updates(nb):
    record(nb)
    batches = nb["batches"]
    hits = (nb["net"](batches[0][0]).argmax(1) == batches[0][1]).sum()
    _, after = eager(nb, batches)
    assert nbkit.get_graph("hits", step=-1).fit(batches, fetch="hits")[0] == hits
    assert_close(weights(nb), after)
    with pytest.raises(nbkit.Refusal, match=r"get_graph\('hits', step=-1\)"):
        nbkit.get_graph(step=-1).fit(batches, fetch="hits")


def test_steps_are_counted_from_zero(nb):
    record(nb)
    for number in (0, 2, -1, -3):
        assert nbkit.get_graph(step=number).run(fetch="x", trial=True).equal(nb["batches"][number][0])
    with pytest.raises(nbkit.Refusal, match="holds steps 0 to 3"):
        nbkit.get_graph(step=4)
    with pytest.raises(TypeError, match="number of a step"):
        nbkit.get_graph(step="last")


def test_a_loop_past_the_limit_gives_its_last_steps(nb):
    record(nb, LOOP.replace("(batches)", "(batches * 50)"), "nbkit.workspace().limit = 100")
    with pytest.raises(nbkit.Refusal, match="Step 3 has been forgotten"):
        nbkit.get_graph(step=3)
    assert nbkit.get_graph(step=197).run(fetch="x", trial=True).equal(nb["batches"][1][0])
    losses, after = eager(nb, nb["batches"])
    assert_close(nbkit.get_graph(step=-1).fit(nb["batches"], fetch="loss"), losses)
    assert_close(weights(nb), after)


@pytest.mark.parametrize("line", ["loss = F", "loss.backward", "opt.step", "schedule.step"])
def test_an_interrupted_loop_gives_its_last_whole_step(nb, line):
    loop = (LOOP + "    schedule.step()").replace(line, f"if i == 2: raise KeyboardInterrupt\n    {line}")
    record(nb, loop, "schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 1.0)")
    step = nbkit.get_graph(step=-1)
    assert step.run(fetch="x", trial=True).equal(nb["batches"][1][0])
    assert step.nodes[-1].op == "scheduler.step"


def test_a_loop_that_failed_gives_its_last_whole_step(nb):
    assert record(nb, setup="batches[3] = (torch.ones(8, 5), batches[3][1])").error_in_exec
    losses, _ = eager(nb, nb["batches"][:2])
    assert_close(nbkit.get_graph(step=-1).fit(nb["batches"][:2], fetch="loss"), losses)


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        ("for x, y in batches:\n    scores = net(x)", "has no training loop"),
        ("for x, y in batches:\n    net(x).sum().backward()", "no update follows"),
    ],
)
def test_what_does_not_train_has_no_step(nb, loop, reason):
    record(nb, loop)
    with pytest.raises(nbkit.Refusal, match=reason):
        nbkit.get_graph(step=-1)


def test_a_loop_in_graph_mode_has_a_step(nb):
    nb(SETUP)
    losses, after = eager(nb, nb["batches"])
    for cell in ("%immediate_off", LOOP, "%mode off"):
        nb(cell)
    assert_close(nbkit.get_graph(step=-1).fit(nb["batches"], fetch="loss"), losses)
    assert_close(weights(nb), after)


def test_fit_takes_dicts_and_ignores_what_it_does_not_use(nb):
    record(nb)
    losses, after = eager(nb, nb["batches"] * 2)
    batches = [{"id": "text", "y": y.numpy(), "x": x, "scores": None} for x, y in nb["batches"]]
    found, scores = nbkit.get_graph(step=-1).fit(batches, epochs=2, fetch=["loss", "scores"])
    assert_close((found, weights(nb)), (losses, after))
    assert scores.shape == (8, 8, 3)


def test_rows_of_different_shapes_come_as_a_list(nb):
    record(nb)
    batches = [*nb["batches"], (torch.ones(3, 4), torch.zeros(3).long())]
    assert [len(row) for row in nbkit.get_graph(step=-1).fit(batches, fetch="scores")] == [8, 8, 8, 8, 3]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ("[{'x': x}]", nbkit.Refusal, "`y`  int64"),
        ("[{'inputs': x}]", nbkit.Refusal, "has the keys 'inputs'"),
        ("[x]", nbkit.Refusal, "is a Tensor"),
        ("range(3)", nbkit.Refusal, "`x`  float32"),
        ("{'x': x, 'y': y}", TypeError, "for one"),
        ("[]", ValueError, "empty"),
        ("iter(batches), epochs=2", ValueError, "after the first"),
        ("batches, epochs=1.5", ValueError, "whole number"),
    ],
)
def test_bad_batches_are_refused_before_anything_changes(nb, arguments, error, words):
    record(nb)
    before = weights(nb)
    with pytest.raises(error, match=words):
        nb(f"nbkit.get_graph(step=-1).fit({arguments})")
    assert_close(weights(nb), before, rtol=0, atol=0)


def test_fit_takes_a_graph_with_placeholders(nb):
    nb(SETUP + "%immediate_off")
    nb("y, x = nbkit.placeholder('y', ('n',), torch.long), nbkit.placeholder('x', ('n', 4))")
    nb("loss = F.cross_entropy(net(x), y)\nopt.zero_grad(); loss.backward(); opt.step()\n%mode off")
    losses, _ = eager(nb, nb["batches"])
    assert_close(nbkit.get_graph().fit([(y, x) for x, y in nb["batches"]], fetch="loss"), losses)


def test_fit_refuses_the_graph_of_a_whole_loop(nb):
    record(nb)
    with pytest.raises(nbkit.Refusal, match="step=-1"):
        nbkit.get_graph().fit(nb["batches"])


def test_an_interrupt_waits_for_the_end_of_the_step(nb):
    record(nb)
    _, after = eager(nb, nb["batches"][:2])
    usual, calls = signal.getsignal(signal.SIGINT), []

    def interrupt(gradient):
        calls.append(gradient)
        if len(calls) == 2:
            _thread.interrupt_main()

    nb["net"][2].bias.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        nbkit.get_graph(step=-1).fit(nb["batches"])
    assert "after 2 whole steps" in caught.value.__notes__[0]
    assert_close(weights(nb), after)
    assert signal.getsignal(signal.SIGINT) is usual


def test_fit_refuses_at_a_guard_or_assumes_it(nb):
    record(nb, LOOP.replace("scores = net(x)", "scores = net(x / x.abs().max().item())"))
    with pytest.warns(UserWarning, match="varied"):
        step = nbkit.get_graph(step=-1)
    with pytest.raises(nbkit.Refusal, match="No update had been applied"):
        step.fit(nb["batches"])
    with pytest.warns(UserWarning, match="went past") as said:
        assert step.fit(nb["batches"], fetch="loss", assume=True).shape == (4,)
    assert len(said) == 1


def test_a_number_that_varied_is_said_once(nb):
    record(nb, LOOP.replace("(scores, y)", "(scores, y) * (i + 1)"))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        step = nbkit.get_graph(step=-1)
        step.fit(nb["batches"], epochs=2)
    (warning,) = said
    assert "loss = F.cross_entropy(scores, y) * (i + 1)" in str(warning.message)


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (LOOP + "    opt.param_groups[0]['lr'] = 0.1 / (i + 2)", "varied"),
        (LOOP + "    if i == 1:\n        net[0].bias.data.zero_()", "bias.data.zero_"),
        ("for _ in range(2):\n    " + LOOP.replace("\n", "\n    ") + "schedule.step()", "schedule.step"),
        (
            LOOP.replace("    scores =", "    if i == 2:\n        x = x.flip(1)\n    scores ="),
            r"(?s)not all do.*x.flip",
        ),
        (LOOP.replace("net(x)", "net([x, x.flip(1)][i % 2])"), "not all do the same"),
        ("net.append(nn.BatchNorm1d(3))\n" + LOOP + "    if i == 1:\n        net(x + 1)", r"net\(x \+ 1\)"),
        (
            "for _ in range(2):\n    last = torch.zeros(3)\n    "
            + LOOP.replace("net(x)", "net(x) + last; last = scores[0].detach()").replace("\n", "\n    "),
            "started this value afresh",
        ),
        (LOOP + "    if i == 0:\n        opt.param_groups[0]['lr'] = 0.01", "only some of its passes"),
        (LOOP.replace("opt.step()", "if i == 2: opt.step()"), "stopped in the middle"),
    ],
)
def test_what_the_step_does_not_repeat_is_said(nb, loop, words):
    record(nb, loop, "schedule = torch.optim.lr_scheduler.StepLR(opt, 1)")
    with pytest.warns(UserWarning, match=words):
        nbkit.get_graph(step=-1)


def test_a_carried_value_is_that_of_the_last_pass_even_if_no_update_followed(nb):
    loop = LOOP.replace("scores = net(x)", "mean = 0.5 * mean + x.mean(0)\n    scores = net(x - mean)")
    record(nb, loop.replace("opt.step()", "if i % 2: opt.step()"), "mean = torch.zeros(4); del batches[3]")
    (x, y), start = nb["batches"][0], nb["mean"].clone()
    with pytest.warns(UserWarning, match="stopped in the middle"):
        nbkit.get_graph(step=-1).fit([(x, y)] * 2)
    assert_close(nb["mean"], start / 4 + 1.5 * x.mean(0))


def test_a_last_batch_that_took_its_own_branch_does_not_stand_for_the_others(nb):
    loop = LOOP.replace("net(x)", "torch.stack([net(row) for row in x])")
    record(nb, loop, "batches.append((torch.randn(3, 4), torch.randint(3, (3,))))")
    losses, _ = eager(nb, nb["batches"][:4])
    with warnings.catch_warnings(action="ignore"):
        assert_close(nbkit.get_graph(step=-1).fit(nb["batches"][:4], fetch="loss"), losses)


def test_fields_that_could_be_mixed_up_are_taken_by_name_alone(nb):
    loop = "for i in range(0, 8, 2):\n    (Y[i : i + 2] - net[:2](X[i : i + 2])[:, :4]).sum().backward(); opt.step()"
    record(nb, loop, "X, Y = torch.randn(8, 4), torch.randn(8, 4)")
    with pytest.raises(nbkit.Refusal, match="Give each batch as a dict"):
        nbkit.get_graph(step=-1).fit([(nb["X"], nb["Y"])])


@pytest.mark.parametrize("batch", ["(x, y)", "{'a': x, 'b': y}"])
def test_one_tensor_in_two_places_of_the_recorded_batch_cannot_become_two(nb, batch):
    keys = (0, 1) if batch[0] == "(" else "ab"
    loop = "for b in batches:\n    F.mse_loss(net(b[{!r}]), b[{!r}][:, :3]).backward(); opt.step()".format(
        *keys
    )
    record(nb, loop, f"pack = lambda x, y: {batch}\nbatches = [pack(x, x) for x, _ in batches]")
    step, x = nbkit.get_graph(step=-1), torch.randn(8, 4)
    step.fit([nb["pack"](x, x.clone())])
    with pytest.raises(nbkit.Refusal, match="one tensor in both places"):
        step.fit([nb["pack"](x, x + 1)])


def test_a_step_for_several_sizes_follows_their_rule_if_assumed_and_exports(nb):
    loop = LOOP.replace("net(x)", "net(x.view(2 * len(x), 2).view(len(x), 4))")
    record(nb, loop, "batches.append((torch.randn(3, 4), torch.randint(3, (3,))))")
    step, (x, y) = nbkit.get_graph(step=-1), nb["batches"][0]
    assert_close(step.prune("scores").to_fx()(x[:3]), nb["net"](x[:3]))
    with pytest.raises(nbkit.Refusal, match="dynamic"):
        step.fit([(x[:5], y[:5])])
    losses, _ = eager(nb, [(x[:5], y[:5])])
    with pytest.warns(UserWarning, match="went past"):
        assert_close(step.fit([(x[:5], y[:5])], fetch="loss", assume=True), losses)


def test_a_mask_that_a_module_keeps_is_no_part_of_the_batch(nb):
    setup = """
class Masked(nn.Module):
    mask = None
    def forward(self, x):
        if self.mask is None or self.mask.size(0) != len(x):
            self.mask = torch.ones(len(x), len(x)).tril()
        return self.mask @ x
net.append(Masked())
batches.append((torch.randn(3, 4), torch.randint(3, (3,))))
"""
    record(nb, "for _ in range(2):\n    " + LOOP.replace("\n", "\n    "), setup)
    with warnings.catch_warnings(action="ignore"):
        step = nbkit.get_graph(step=-1)
    losses, _ = eager(nb, nb["batches"][:4])
    assert_close(step.fit(nb["batches"][:4], fetch="loss"), losses)
    with pytest.raises(nbkit.Refusal, match="drop_last=True"):
        step.fit(nb["batches"][4:])


def test_fit_says_what_a_newcomer_got_wrong(nb):
    record(nb)
    step = nbkit.get_graph(step=-1)
    with pytest.raises(nbkit.Refusal, match=r"For one, write `fit\(\[\(x, y\)\]\)`"):
        step.fit(nb["batches"][0])
    with pytest.raises(nbkit.Refusal) as caught:
        step.fit(nb["batches"], fetch="los")
    assert "leaves logging out" not in str(caught.value)


def test_batches_that_are_left_over_are_said(nb):
    record(
        nb,
        LOOP.replace("    opt.zero_grad()\n", "").replace(
            "opt.step()", "if i % 2: opt.step(); opt.zero_grad()"
        ),
    )
    with pytest.warns(UserWarning, match="had 1 left over"):
        assert nbkit.get_graph(step=-1).fit(nb["batches"][:3], fetch="loss").shape == (1,)


def test_a_carried_value_goes_from_run_to_run_but_not_out_of_a_trial(nb):
    loop = LOOP.replace("scores = net(x)", "mean = 0.5 * mean + 0.5 * x.mean(0)\n    scores = net(x - mean)")
    record(nb, loop, "mean = torch.zeros(4)")
    step, x, start = nbkit.get_graph(step=-1), torch.full((8, 4), 2.0), nb["mean"].clone()
    assert_close(step.run({"x": x}, "mean", trial=True), start / 2 + 1)
    assert_close(step.run({"x": x}, "mean"), start / 2 + 1)
    assert_close(nbkit.get_graph(step=-1).run({"x": x}, "mean"), start / 4 + 1.5)
    assert_close(nb["mean"], start / 4 + 1.5)
    given = torch.zeros(4)
    assert_close(step.run({"x": x, "mean": given}, "mean"), torch.ones(4))
    assert not given.any()


def test_a_step_leaves_the_flags_as_they_were(nb):
    record(nb, setup="net.append(nn.BatchNorm1d(3, affine=False))")
    losses, _ = eager(nb, nb["batches"])
    nb["net"].eval()
    assert_close(nbkit.get_graph(step=-1).fit(nb["batches"], fetch="loss"), losses)
    assert not any(module.training for module in nb["net"].modules())


def test_a_step_prunes_draws_and_explains_a_failure(nb):
    record(nb)
    step, before = nbkit.get_graph(step=-1), weights(nb)
    x, y = nb["batches"][0]
    assert_close(step.prune("scores").fit([(x, y)], fetch="scores")[0], nb["net"](x))
    assert_close(weights(nb), before, rtol=0, atol=0)
    assert "cross_entropy" in step.to_dot().source
    with pytest.raises(nbkit.NodeError, match=r"scores = net\(x\)"):
        step.fit([(x[:, :3], y)])


def test_a_scaler_skips_the_update_after_an_overflow(nb):
    loop = LOOP.replace("loss.backward()", "scaler.scale(loss).backward()")
    record(
        nb,
        loop.replace("opt.step()", "scaler.step(opt); scaler.update()"),
        "scaler = torch.amp.GradScaler('cpu')",
    )
    (x, y), scale = nb["batches"][0], nb["scaler"].get_scale()
    _, after = eager(nb, [(x, y)])
    nbkit.get_graph(step=-1).fit([(x * torch.inf, y), (x, y)])
    assert_close(weights(nb), after)
    assert nb["scaler"].get_scale() == scale / 2


@pytest.mark.parametrize("way", ["step", "cell"])
def test_the_line_in_a_refusal_over_a_size_works(nb, way):
    body = "rows, columns = data.shape\nout = net(data.view(rows, 2, 2).view(rows, columns)).sum()\n"
    code = {
        "cell": "data = batches[0][0]\n" + body,
        "step": "for data, _ in batches:\n    " + body.replace("\n", "\n    ") + "out.backward(); opt.step()",
    }[way]
    graph = (lambda: nbkit.get_graph(step=-1)) if way == "step" else (lambda: nbkit.get_graph("out"))
    record(nb, code)
    data = torch.randn(5, 4)
    with pytest.raises(nbkit.Refusal) as caught:
        graph().run({"data": data})
    number, line = re.search(
        r"before In\[\d+\], line (\d+), and record again:\n  (.*)", str(caught.value)
    ).groups()
    lines = code.splitlines()
    lines.insert(int(number) - 1, "    " * (way == "step") + line)
    nb("%workspace --reset")
    record(nb, "\n".join(lines))
    expected = nb["net"](data).sum()
    assert_close(graph().run({"data": data}, "out"), expected)


CLOSURE = """\
def closure():
    opt.zero_grad()
    loss = F.cross_entropy(net(x), y)
    loss.backward()
    return loss
for x, y in batches:
    opt.step(closure)
"""


def test_a_closure_that_is_called_once_is_recorded_op_by_op(nb):
    record(nb, CLOSURE)
    (node,) = [node for node in nbkit.get_graph(step=-1).nodes if node.op == "cross_entropy"]
    assert (node.source.function, node.source.line) == ("closure", 3)


@pytest.mark.parametrize("optimizer", ["Adam", "LBFGS"])
def test_a_failure_in_a_closure_names_its_line(nb, optimizer):
    setup = f"opt = torch.optim.{optimizer}(net.parameters())\nbatches[3] = (torch.ones(8, 5), batches[3][1])"
    report = record(nb, CLOSURE, setup).error_in_exec.nbkit_report
    with pytest.raises(nbkit.NodeError) as caught:
        nbkit.get_graph(step=-1).fit(nb["batches"][3:])
    for told in (report, caught.value.report):
        assert told.node.source.text.strip() == "loss = F.cross_entropy(net(x), y)"
        assert "opt.step(closure)" in str(told)


def test_a_saved_function_of_the_step_number_ends_with_a_refusal(nb, tmp_path):
    setup = "rates = [1.0] * 6 + [0.5]\nschedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: rates[n])"
    record(nb, LOOP + "    schedule.step()", setup)
    nbkit.get_graph(step=-1).save(tmp_path / "step.nbkit")
    with pytest.raises(nbkit.Refusal, match="schedule for 7 steps"):
        nbkit.load(tmp_path / "step.nbkit").fit(nb["batches"])
