"""Private PyTorch APIs and tests of PyTorch's version. `lazy/tracing.py` has those of Dynamo."""

import contextlib
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.data._utils.collate import default_collate_fn_map

Function = TypeVar("Function", bound=Callable[..., Any])
Subclass = TypeVar("Subclass", bound=Tensor)

HAS_OLD_COMPILER = torch.__version__ < "2.13"
NODES_OWN_GRAPH = torch.__version__ >= "2.13"
"""Whether the Python object of a custom Function's node keeps that node alive."""
_NOTHING = contextlib.nullcontext()
_set_read_error = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)

without_torch_function = torch._C.DisableTorchFunctionSubclass
has_torch_function = torch._C._is_torch_function_enabled
no_torch_function: Any = torch._C._disabled_torch_function_impl
assert_on_device = torch._assert_async
"""Fails the device if a 0-d condition is false. CUDA refuses a message of over 254 characters."""
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
"""Whether a tensor comes from a `torch.func` transform."""
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
running_node = torch._C._current_autograd_node
backward_id = torch._C._current_graph_task_id
after_backward = torch.autograd.Variable._execution_engine.queue_callback
collate_functions = default_collate_fn_map
is_backward_batched = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C._dispatch_key_parse("VmapMode")
)


def autograd_in_operator() -> contextlib.AbstractContextManager:
    """Switches autograd back on inside the body of a `torch.library` operator."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def is_in_forward_mode() -> bool:
    """Whether any tensor may carry a tangent."""
    return forward_ad._current_level >= 0


def process_group(name: str) -> Any:
    """The group with this name. Groups travel by name, since an operator cannot take one."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, hidden from Dynamo if that is loaded. Loading it here would take seconds."""
    return _disabled(function) if "torch._dynamo" in sys.modules else function


@functools.cache
def _disabled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)


def without_memory(
    kind: type[Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Subclass:
    """A tensor that has no memory. A kernel that asks for its address gets an error."""
    tensor: Any = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def refuse_reading(tensor: Tensor, message: str) -> None:
    """Turns a crash into an error, for C++ that reads a tensor without memory.

    Only builds of PyTorch for GPUs can do this.
    """
    if _set_read_error is not None:
        _set_read_error(torch._C._storage_id(tensor), message)  # type: ignore[attr-defined]


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Swaps shape, dtype, device and memory. Each keeps its class and its Python attributes."""
    torch._C._swap_tensor_impl(first, second)


def version(tensor: Tensor) -> int:
    """Counts the changes in place. A tensor made under `inference_mode` has no counter."""
    return 0 if Tensor.is_inference(tensor) else tensor._version


def is_counting_flops() -> bool:
    """Whether a `FlopCounterMode` is active."""
    modes = _get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def history(tensor: Tensor) -> object:
    """The last operation that autograd recorded for the memory of `tensor`."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 holds the module's weights, in any unit."""
    return getattr(module, "_is_fsdp_managed_module", False)


def mutates(operator: Any) -> bool:
    return operator._schema.is_mutable


def is_inside_autograd_function() -> bool:
    """Unlike `no_grad`, the forward of a Function switches off forward-mode gradients too."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not torch._C._is_fwd_grad_enabled()


def has_saved_tensor_hooks() -> bool:
    """As under activation checkpointing or offloading."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def checkpoint_depth() -> int:
    """How many activation checkpoints will run the current code again.

    Only their names tell their saved-tensor hooks from those that offload.
    """
    with without_saved_tensor_hooks() as hooks:
        return sum("checkpoint" in str(getattr(pack, "__module__", "")) for pack, _ in hooks)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[list[tuple]]:
    """Takes off all the pairs of hooks, lists them, and puts them back."""
    autograd: Any = torch._C._autograd
    hooks = []
    while has_saved_tensor_hooks():
        hooks.append(autograd._top_saved_tensors_default_hooks(True))
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield hooks
    finally:
        for pack, unpack in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(pack, unpack)


def recording(keeps_hooks: bool = True) -> contextlib.AbstractContextManager:
    """Records gradients for something that is made once and then reused in any grad mode.

    With `keeps_hooks`, saved tensors still go to hooks that offload them. They never go to a
    checkpoint, whose second run would not make them again.
    """
    skips_hooks = has_saved_tensor_hooks() and (not keeps_hooks or checkpoint_depth() > 0)
    is_recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    return _NOTHING if is_recording and not skips_hooks else _start_recording(skips_hooks)


@contextlib.contextmanager
def _start_recording(skips_hooks: bool) -> Iterator[None]:
    hooks = torch.autograd.graph.saved_tensors_hooks(_save, _restore) if skips_hooks else _NOTHING
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        yield


def _save(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version(tensor)


def _restore(saved: tuple[Tensor, int]) -> Tensor:
    """Autograd checks the version of a saved tensor only if there are no hooks."""
    if version(saved[0]) != saved[1]:
        raise RuntimeError(
            f"A tensor of shape {tuple(saved[0].shape)} was changed in place, but the gradient of "
            "lazy logits needs its old values. Change it after backward."
        )
    return saved[0]


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    """False while `torch.compile(fullgraph=True)` is tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.root_tx.one_graph


def is_building_graph() -> bool:
    """Whether this thread is inside the compiler, from its first trace to its last guard."""
    return torch._guards.CompileContext.try_get() is not None


def breaks_graph(function: Function) -> Function:
    """Compiled code breaks its graph at this function, and runs it eagerly."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


@breaks_graph
def break_graph() -> None:
    pass


@breaks_graph
def call_eagerly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def never_compiled_alone(function: Function) -> Function:
    """Compiled code may inline this function. If eager code calls it, it runs eagerly.

    Otherwise torch 2.11 compiles it for one method of `Tensor`, and reuses the result for others.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def surely(condition: Any) -> bool:
    """False if the compiler cannot know, as for the number of tokens that a mask keeps."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def name_of(function: Any) -> str:
    """The name of what `__torch_function__` was given: a function, a method or an attribute."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(function)  # with its namespace, so that it is not taken for PyTorch's own
    name = function.__name__
    if name in ("__get__", "__set__"):
        attribute = function.__self__
        return getattr(attribute, "fget", attribute).__name__
    return name


def pretend_to_have_hooks(module: nn.Module) -> None:
    """Marks a hook that does not exist. Only the compiler notices."""
    marks = OrderedDict({**module._forward_hooks_with_kwargs, -1: True})
    object.__setattr__(module, "_forward_hooks_with_kwargs", marks)


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made this copy of a module."""
    return getattr(module, "_is_replica", False)


def leaf_of(node: Any) -> Any:
    """The leaf to whose `.grad` this node adds."""
    return node.variable


def will_accumulate(node: Any) -> bool:
    """Whether the running backward adds to the `.grad` of the leaf that this node belongs to."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # `torch.autograd.grad` was asked for this leaf's gradient.
        return False


def has_hook_that_needs_gradient(node: Any) -> bool:
    """Whether a hook on this node's leaf would go wrong if the node were given no gradient."""
    if leaf_of(node)._backward_hooks:
        return True
    # A node does not list its pre-hooks, but the handle of a new one leads to the others.
    with node.register_prehook(lambda _: None) as handle:
        return len(handle.hooks_dict_ref()) > 1
