"""Run torch's ops on its own sample inputs, and compare what each wrote and drew with the op table.

Torch's test utilities change global settings, so this runs in a process of its own and prints JSON.
The argument is the number of samples per op.
"""

import collections
import contextlib
import itertools
import json
import sys
import types
import unittest
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nbkit.graph.ops import Role, describe
from nbkit.graph.structure import leaves

seen = collections.defaultdict(set)


def contents(tensor):
    dense = tensor.detach().to_dense() if tensor.layout is not torch.strided else tensor.detach()
    dense = dense.int_repr() if dense.is_quantized else dense.resolve_conj().resolve_neg()
    return tensor.shape, dense.flatten().contiguous().clone().view(torch.uint8).numpy().tobytes()


def judge(func, args, kwargs):
    op, name = describe(func), f"{getattr(func, '__module__', None)}: {getattr(func, '__name__', func)}"
    if op.role is not Role.COMPUTE:
        return func(*args, **kwargs)
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        tensors = [
            t
            for t in leaves((args, kwargs), torch.Tensor)
            if not (t.is_nested or t.is_meta or t._is_zerotensor())
        ]
        generators = [torch.default_generator, *leaves((args, kwargs), torch.Generator)]
        before, states = list(map(contents, tensors)), [g.get_state() for g in generators]
    result = func(*args, **kwargs)
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        believed = leaves(op.written(args, kwargs), torch.Tensor)
        for tensor, was in zip(tensors, before):
            if contents(tensor) != was:
                known = any(tensor is other or torch._C._is_alias_of(tensor, other) for other in believed)
                seen["wrote" if known else "unknown writes"].add(name)
        if not all(torch.equal(g.get_state(), state) for g, state in zip(generators, states)):
            seen["drew" if op.draws and op.draws(args, kwargs) else "unknown draws"].add(name)
    seen["ran"].add(name)
    return result


class Functions(TorchFunctionMode):
    """Sees the calls that users write."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return judge(func, args, kwargs or {})


class Kernels(TorchDispatchMode):
    """Sees the `torch.ops` calls that exported programs make."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return judge(func, args, kwargs or {})


def from_op_samples(count):
    from torch.testing._internal import common_methods_invocations as samples

    for info in samples.op_db:
        supported = info.supported_dtypes("cpu")
        dtype = torch.float32 if torch.float32 in supported else min(supported, key=str, default=None)
        for call in filter(None, (info.op, info.method_variant, info.inplace_variant)) if dtype else ():
            for sample in itertools.islice(info.sample_inputs("cpu", dtype), count):
                yield lambda call=call, s=sample: call(s.input, *s.args, **s.kwargs)


def from_module_samples(count):
    from torch.testing._internal.common_modules import module_db

    for info, training in itertools.product(module_db, (True, False)):
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": training}
        for sample in itertools.islice(info.module_inputs_func(info, **options), count):

            def call(
                kind=info.module_cls, made=sample.constructor_input, given=sample.forward_input, on=training
            ):
                kind(*made.args, **made.kwargs).train(on)(*given.args, **given.kwargs)

            yield call


def without_samples():
    x, quantization = torch.randn(4, 3, 2), torch.ao.quantization
    for kind in (
        "FusedMovingAvgObsFakeQuantize",
        "FakeQuantize",
        "HistogramObserver",
        "PerChannelMinMaxObserver",
    ):
        yield lambda kind=kind: getattr(quantization, kind)()(x)
    for name in nn.init.__all__:
        for extra in ((), (0.5,)):
            yield lambda name=name, extra=extra: getattr(nn.init, name)(torch.ones(3, 3), *extra)
    for kind, how in itertools.product(
        (torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad), ("fused", "foreach")
    ):

        def step(kind=kind, how=how):
            weight, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu", growth_interval=1)
            scaler.scale(weight.square().sum()).backward()
            scaler.step(kind([weight], lr=0.1, **{how: True}))
            scaler.update()

        yield step
    statistics, indices = lambda: (torch.zeros(3), torch.ones(3)), torch.tensor([[0, 1]])
    yield lambda: torch.batch_norm_update_stats(x, *statistics(), 0.1)
    yield lambda: torch.instance_norm(x, None, None, *statistics(), True, 0.1, 1e-5, False)
    yield lambda: torch._batch_norm_impl_index(x, None, None, *statistics(), True, 0.1, 1e-5, False)
    yield lambda: F.embedding(indices, torch.ones(2, 3), max_norm=0.1)
    yield lambda: F.embedding_bag(indices, torch.ones(2, 3), max_norm=0.1)
    yield lambda: torch.max(x, 0, out=(torch.zeros(3, 2), torch.zeros(3, 2, dtype=torch.long)))
    yield lambda: F.gumbel_softmax(x)
    yield lambda: torch.lobpcg(torch.eye(9) + 1, k=1)
    yield lambda: x.clone().apply_(abs)
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        yield lambda kind=kind: kind(2, 2, 2, dropout=0.5)(nn.utils.rnn.pack_sequence(list(x)))
    for kind in ("Beta", "Gamma", "Binomial", "VonMises"):
        yield lambda kind=kind: getattr(torch.distributions, kind)(
            torch.tensor(3.0), torch.tensor(0.5)
        ).sample()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # The samples need nothing of this package but a base class.
    sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))
    samples = int(sys.argv[1])
    for mode in (Functions, Kernels):
        for call in itertools.chain(
            from_op_samples(samples), from_module_samples(samples), without_samples()
        ):
            # Not every sample suits every spelling: a result that broadcasts cannot be written in place.
            with contextlib.suppress(Exception), mode():
                call()
    print(json.dumps({key: sorted(names) for key, names in seen.items()}))
