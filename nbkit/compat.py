"""Every private torch name that nbkit uses, so that a new torch release means reading one file."""

from __future__ import annotations

import contextlib
import logging
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

without_fakes = fake_tensor.unset_fake_temporarily
FakeTensor = fake_tensor.FakeTensor
SizeDependsOnData = fake_tensor.DynamicOutputShapeException
# What a fake tensor raises for an op that may be fine on real ones.
NO_RULE = (
    SizeDependsOnData,
    fake_tensor.DataDependentOutputException,
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
    NotImplementedError,
)

is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
base_of = operator.attrgetter("_base")
_modules, _tracing_state = torch.nn.modules.module, torch._C._get_tracing_state
_CALL = torch.nn.Module._call_impl
PLAIN_CALL = torch.nn.Module._wrapped_call_impl
split_evenly = torch._C._VariableFunctions.split  # type: ignore[attr-defined]
is_view = torch.Tensor._is_view
# Raises for an inference tensor; `version` does not. For speed, `record/shortcut.py` spells it out twice.
version_counter = operator.attrgetter("_version")
without_transforms = torch._C._DisableFuncTorch
without_overrides = torch._C.DisableTorchFunction
# Autograd numbers its nodes as it makes them, which is how a `grad_fn` is matched to its op.
next_sequence = torch._C._autograd._get_sequence_nr
is_profiling = torch._C._autograd._profiler_enabled
let_profiler_see = torch._C._autograd._enable_record_function
# One vector of all the elements of some tensors, made in a single call.
flatten_all = torch._C._nn.flatten_dense_tensors  # type: ignore[attr-defined]
make_wrapper = torch.Tensor._make_wrapper_subclass
mode_count = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at
push_mode = torch._C._push_on_torch_function_stack
pop_mode = torch._C._pop_torch_function_stack


def any_autocast_with_mps() -> bool:
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


# Torch's own test leaves out MPS. It runs for every op, so only a build that has MPS pays for more.
any_autocast = any_autocast_with_mps if torch.backends.mps.is_built() else torch._C._is_any_autocast_enabled


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all tensors that share memory, as long as one of them lives."""
    try:
        return storage_address(tensor)
    except (RuntimeError, NotImplementedError):
        return id(tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements are plain bytes in memory."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_transformed(tensor)
    return tensor.layout is torch.strided and not special


def call_under(mode: TorchFunctionMode, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """From a mode's handler, call `func` so that the mode sees the ops inside it, where torch can."""
    if (redispatch := getattr(torch.overrides, "redispatch_function", None)) is None:
        return func(*args, **kwargs)
    with mode:
        return redispatch(func, types, args, kwargs)


def active_modes() -> list[TorchFunctionMode]:
    return [mode_at(index) for index in range(mode_count())]


def remove_mode(mode: TorchFunctionMode) -> None:
    """Take a mode off this thread's stack, wherever it is: `torch.device` may have moved it."""
    modes = [pop_mode() for _ in range(mode_count())]
    for other in reversed(modes):
        if other is not mode:
            push_mode(other)


class set_aside:
    """Take a mode off the stack for a block, and put it back where it was."""

    def __init__(self, mode: TorchFunctionMode) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        if mode_count() == 1 and mode_at(0) is self._mode:
            self._stack = [self._mode]
            pop_mode()
        else:
            self._stack = active_modes()
            remove_mode(self._mode)

    def __exit__(self, *error: Any) -> None:
        for _ in range(mode_count()):
            pop_mode()
        for mode in self._stack:
            push_mode(mode)


def version(tensor: torch.Tensor) -> int | None:
    """How often the tensor's memory was written. Graph-mode and inference tensors do not count."""
    return None if hasattr(tensor, "has_no_value") or tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def settings_now() -> Callable[[], None]:
    """A function that puts back this thread's grad mode, autocast and default dtype."""
    grad, dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    devices = ("cpu", "cuda", "mps", "xpu")
    casts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]

    def restore() -> None:
        torch._C._set_grad_enabled(grad)
        torch.set_default_dtype(dtype)
        for device, enabled, cast in casts:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, cast)

    return restore


def sequence_of(grad_fn: Any) -> int:
    return grad_fn._sequence_nr()


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [table for table in tables if table is not None]


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Exchange what two tensor objects hold, and say whether autograd still uses what `first` held."""
    torch._C._swap_tensor_impl(first, second)
    return second._use_count() > 1  # type: ignore[attr-defined]


def mark_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for a tensor subclass."""
    tensor._is_param = True  # type: ignore[attr-defined]


def unmark_parameter(tensor: torch.Tensor) -> bool:
    return tensor.__dict__.pop("_is_param", False)


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module.__dict__.get("_parameters", {})


def children_of(module: torch.nn.Module) -> Any:
    return module._modules


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module.__dict__.get("_buffers", {})


def only_forwards(module: torch.nn.Module) -> bool:
    """Whether calling a module does nothing but call its `forward`. This is torch's own test."""
    own = module.__dict__
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
        or own.get("_compiled_call_impl")
        or type(module)._call_impl is not _CALL
        or _tracing_state()
    )


_Overload, _Packet = torch._ops.OpOverload, torch._ops.OpOverloadPacket


def _overloads(func: Any, name: str) -> list[Any]:
    """The registered ops behind a function: its own, or for a function of torch's, ATen's of that name."""
    if isinstance(func, _Overload):
        return [func]
    if not isinstance(func, _Packet):
        is_torch = is_own_op(func) or (getattr(func, "__module__", None) or "").partition(".")[0] == "torch"
        func = getattr(torch.ops.aten, name, None) if is_torch else None
    if not isinstance(func, _Packet):
        return []
    overloads = [getattr(func, overload) for overload in func.overloads()]
    # TorchScript has overloads for lists and numbers under the same names.
    return [overload for overload in overloads if torch._C._dispatch_has_kernel(overload.name())]


def schemas(func: Any, name: str) -> list[torch.FunctionSchema]:
    """A Python caller passes `out=` whatever a schema calls it, so those overloads are left out."""
    found = [overload._schema for overload in _overloads(func, name)]
    if isinstance(func, (_Overload, _Packet)):
        return found
    return [schema for schema in found if not any(argument.is_out for argument in schema.arguments)]


def is_seeded_op(func: Any, name: str) -> bool:
    """Whether some overload is tagged as drawing random numbers."""
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in _overloads(func, name))


def namespace(func: Any) -> str | None:
    """Such as "aten", for a function of `torch.ops`."""
    return str(func).partition(".")[0] if isinstance(func, (_Overload, _Packet)) else None


def is_own_op(func: Any) -> bool:
    """Whether this is an op of ATen's, or a part of torch's C interface to them."""
    if isinstance(func, (_Overload, _Packet)):
        return namespace(func) in ("aten", "profiler")
    # A property's `__get__` is bound to its descriptor.
    descriptor = func.__self__ if isinstance(func, types.MethodWrapperType) else func
    if isinstance(descriptor, property):
        return getattr(descriptor.fget, "__module__", None) == "torch._tensor"
    if getattr(descriptor, "__objclass__", None) is torch._C.TensorBase:
        return True
    module = getattr(func, "__module__", None) or ""
    return isinstance(func, (types.BuiltinFunctionType, type)) and module.partition(".")[0] == "torch"


class KernelMode(TorchDispatchMode):
    """Sees each kernel that an op runs, without the import of the compiler that torch's own class makes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def kernel_family(kernel: Any) -> Any:
    """`aten.add` for `aten.add.Tensor`: the key of torch's FLOP formulas."""
    return kernel._overloadpacket


def fake_mode(unknown_sizes: bool = False) -> Any:
    """A mode in which tensors have shapes but no data."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return fake_tensor.FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv() if unknown_sizes else None
    )


@contextlib.contextmanager
def inferring() -> Iterator[None]:
    """Fake tensors log a traceback before they raise it, and a checkpoint would count what they save."""
    hooks_off = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    logger = logging.getLogger(fake_tensor.__name__)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled
        torch._C._autograd._saved_tensors_hooks_set_tracing(hooks_off)


def eager_stance() -> tuple[Any, str, Any] | None:
    """(owner, attribute, value) for `torch.compiler.set_stance("force_eager")`, once there is a compiler."""
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None or not hasattr(frames, "_stance"):
        return None
    return frames, "_stance", frames.DynamoStance("force_eager")


def has_compiler() -> bool:
    """Whether `torch.compile` can build code for the CPU."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return bool(get_cpp_compiler())
    except RuntimeError:
        return False


def transform_entries() -> list[tuple[Any, str, str]]:
    """(owner, attribute, op) for the inner functions that every `torch.func` transform goes through.

    Patching these also catches transforms that were imported or built before recording began.
    """
    from torch._functorch import apis, eager_transforms

    return [
        (apis, "vmap_impl", "vmap"),
        (eager_transforms, "grad_impl", "func.grad"),
        (eager_transforms, "grad_and_value_impl", "func.grad_and_value"),
        (eager_transforms, "_vjp_with_argnums", "vjp"),
        (eager_transforms, "_jvp_with_argnums", "jvp"),
    ]


LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter


def dataset_of(iterator: Any) -> object:
    return iterator._dataset


def tracer_entries() -> list[tuple[Any, str]]:
    """Where torch's tracers can be caught; the inner names also serve `from torch.jit import ...`."""
    jit = torch.jit
    inner = [(jit._script, "_script_impl"), (jit._trace, "_trace_impl"), (jit._trace, "trace_module")]
    if (export := sys.modules.get("torch.export._trace")) and hasattr(export, "_export"):
        inner.append((export, "_export"))
    exported = [(torch.export.ExportedProgram, name) for name in ("module", "run_decompositions")]
    return [*inner, *exported, (jit, "trace_module"), (torch.export, "export"), (torch.export, "load")]


def called_through(frames: int, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "_frames_up": kwargs["_frames_up"] + frames} if "_frames_up" in kwargs else kwargs


def seed_entries() -> list[tuple[Any, str]]:
    """Where `torch.manual_seed` can be caught; the inner name also serves `from torch import ...`."""
    if hasattr(torch.random, "_manual_seed_impl"):
        return [(torch.random, "_manual_seed_impl")]
    return [(torch, "manual_seed"), (torch.random, "manual_seed")]


# Up to torch 2.13 `Function.apply` is Python that goes on to this class, so a patch here also catches an
# `apply` that was looked up earlier.
FunctionBase = torch.autograd.function._SingleLevelFunction
_APPLY = vars(torch._C._FunctionBase)["apply"]
APPLY_IS_COMPILED = vars(torch.autograd.Function)["apply"] is _APPLY
CONTEXT_CLASS = "_backward_cls"


def apply_function(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return _APPLY(cls, *args, **kwargs)


def in_forward() -> bool:
    """Whether this may be inside a custom Function's `forward`."""
    return not torch._C._is_fwd_grad_enabled()


def scaler_state(scaler: Any, output: torch.Tensor) -> dict[str, torch.Tensor]:
    """A `GradScaler`'s tensors, which it makes when it first scales an output."""
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(output.device)
    return {"scaler.scale": scaler._scale, "scaler.growth_tracker": scaler._growth_tracker}


def scaling_of(optimizer: object) -> dict[str, torch.Tensor | None]:
    """What a `GradScaler` hands a fused optimizer for one step, as attributes."""
    attributes = vars(optimizer)
    if "found_inf" not in attributes:
        return {}
    return {name: attributes.get(name) for name in ("grad_scale", "found_inf")}


BROADCAST_STATE, BEFORE_DDP_FORWARD, AFTER_DDP_FORWARD = (
    "_broadcast_coalesced",
    "_pre_forward",
    "_post_forward",
)


def prepare_ddp(ddp: Any, synced: bool) -> None:
    """What `DistributedDataParallel` does before its module's forward. `synced` is false under `no_sync`."""
    with contextlib.nullcontext() if synced else ddp.no_sync():
        ddp._pre_forward()


def arm_ddp(ddp: Any, synced: bool) -> None:
    """What it does after that forward."""
    with contextlib.nullcontext() if synced else ddp.no_sync():
        ddp._post_forward(None)


def unusual_ddp_option(ddp: Any) -> str | None:
    """An option with which DDP does more than `prepare_ddp` and `arm_ddp` repeat."""
    options = {
        "find_unused_parameters": ddp.find_unused_parameters,
        "static_graph": ddp.static_graph,
        "mixed_precision": ddp.mixed_precision,
        "join": ddp._join_config.enable,
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "python_reducer": ddp._use_python_reducer,
    }
    return next((name for name, used in options.items() if used), None)


# `torch.save(obj, ...)` calls this before it opens its file.
BEFORE_SAVING = "_check_save_filelike"
# `model.to()`, `.double()` and `.cuda()` all end here.
MODULE_CONVERSION = "_apply"
# Loops until its values are in range, so it only replays as a whole.
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"

# Private functions that torch's own layers and utilities call, so a saved graph may call them too.
PRIVATE_OPS = """
    torch._assert torch._assert_async torch._is_all_true torch._is_any_true torch.Tensor._is_all_true
    torch.Tensor._is_any_true torch._foreach_norm torch._foreach_mul_ torch._foreach_clamp_min_
    torch._foreach_clamp_max_ torch._native_multi_head_attention torch._transformer_encoder_layer_fwd
    torch._nested_tensor_from_mask torch._nested_tensor_from_mask_left_aligned torch._weight_norm
    torch._pack_padded_sequence torch._pad_packed_sequence torch._C._nn.pad_sequence
    torch._sample_dirichlet torch._standard_gamma torch._shape_as_tensor torch._sparse_sum
    torch._foreach_lerp_ torch._foreach_add_ torch._foreach_sub_ torch._foreach_div_ torch._foreach_copy_
    torch._amp_foreach_non_finite_check_and_unscale_ torch._amp_update_scale_
    torch.Tensor._nnz torch.Tensor._indices torch.Tensor._values torch.nn.init._no_grad_trunc_normal_
    torch._amp_foreach_non_finite_check_and_unscale_ torch._amp_update_scale_
""".split()
# Each of the CPU's kernels for attention, with the GPU's, which has the FLOP formula for both.
ATTENTION_KERNELS = (
    ("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention"),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", "_scaled_dot_product_flash_attention_backward"),
)
# A check on a tensor's contents that `torch.export` keeps in its graph.
assert_in_graph = torch._assert_async
# Where a sequence or chain of schedulers keeps its members, in itself and in its `state_dict()`.
INNER_SCHEDULERS = "_schedulers"
# Where `CyclicLR` keeps the function that it made from its `mode`, and makes again from its state.
OWN_SCALE_FUNCTION = "_scale_fn_ref"


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` runs more than the class's method: hooks, or a replacement that is no scheduler's."""
    step = vars(optimizer).get("step")
    replaced = step is not None and not hasattr(step, "_wrapped_by_lr_sched")
    return replaced or bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
