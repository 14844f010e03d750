"""Recording on a device that runs ahead of Python, as a GPU does. A tensor subclass stands in for one."""

import gc
import weakref

import pytest
import torch
from torch.utils._pytree import tree_map_only

import nbkit


class Remote(torch.Tensor):
    """It says that it is on a GPU, counts the waits for its contents, and can be broken by a bad index."""

    device, is_cpu, is_cuda = torch.device("cuda", 0), False, True
    waits, broken = 0, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **layout)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if Remote.broken and not func.is_view:
            raise RuntimeError("CUDA error: device-side assert triggered")
        Remote.waits += func is torch.ops.aten._local_scalar_dense.default
        inner, options = tree_map_only(Remote, lambda tensor: tensor.inner, (args, kwargs or {}))
        try:
            result = func(*inner, **options)
        except IndexError:
            # The kernel fails after the call has returned.
            Remote.broken, result = True, func(inner[0], torch.zeros_like(inner[1]), *inner[2:], **options)
        return args[0] if result is inner[0] else tree_map_only(torch.Tensor, Remote, result)

    def tolist(self):
        if Remote.broken:
            raise RuntimeError("CUDA error: device-side assert triggered")
        Remote.waits += 1
        return self.inner.tolist()


@pytest.fixture(autouse=True)
def _working_device():
    yield
    Remote.waits, Remote.broken = 0, False


def training(layers, width):
    weights = [Remote(torch.eye(width)).requires_grad_() for _ in range(layers)]

    def step(x):
        for w in weights:
            w.grad = None
            x = (x @ w).tanh()
        loss = x.sum()
        loss.backward()
        with torch.no_grad():
            for w in weights:
                w -= 0.01 * w.grad
        return loss

    return step, Remote(torch.ones(width, width))


def waits_of(steps, call, x):
    Remote.waits = 0
    for _ in range(steps):
        call(x)
    return Remote.waits


@pytest.mark.parametrize("width", [3, 140], ids=["small", "large"])
def test_a_step_waits_for_the_device_a_few_times_however_many_weights_it_has(width):
    found = []
    for layers in (2, 12):
        step, x = training(layers, width)
        with nbkit.mode("immediate"):
            found.append(waits_of(20, step, x))
        assert waits_of(5, nbkit.trace(step, x), x) <= 2 * 5
    assert 0 < found[0] == found[1] <= 4 * 20


def test_a_nan_on_the_device_is_found_with_one_wait_for_many_ops():
    x = Remote(torch.ones(3))
    with nbkit.mode("immediate"):
        for _ in range(50):
            x = x * 1.01
        y = (x - 2).sqrt() + 1
        assert Remote.waits == 0
    assert nbkit.why().node.op == "sqrt" and y.isnan().all()


@pytest.mark.parametrize("later", ["y = rows * 2", "rows.sum().backward()", "rows.sum().item()"])
def test_after_a_device_side_assert_the_users_own_op_fails_with_a_report(nb, later, capsys):
    nb["table"], nb["ids"] = Remote(torch.ones(4, 2)).requires_grad_(), Remote(torch.tensor([1, 4]))
    nb("%immediate_on\nscaled = table * 2\nrows = F.embedding(ids, scaled)")
    error = nb.run(later).error_in_exec
    report = str(error.nbkit_report)
    assert "device-side assert" in report and later in report and "an earlier op has failed" in report
    assert str(nb("%why")) == report
    nb("%mode off")
    assert "Error in callback" not in "".join(capsys.readouterr())


def test_integer_results_on_the_device_count_against_the_budget():
    nbkit.workspace().budget = 100_000
    x, results = Remote(torch.ones(1000, dtype=torch.int64)), []
    for _ in range(3):
        with nbkit.mode("immediate"):
            for _ in range(1000):
                results.append(weakref.ref(x + 1))
    gc.collect()
    assert sum(ref() is not None for ref in results) <= 512
