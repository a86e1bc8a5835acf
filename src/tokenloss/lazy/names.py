"""PyTorch's names for operations: their synonyms, and the kinds that need no rule."""

from typing import Any

_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "div": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_OTHER_OPERATORS = {
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs")},
    "pos": "positive",
    "invert": "bitwise_not",
    "getitem": "indexing",
}
_WORDS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "concat": "cat",
    "linalg_matmul": "matmul",
    "concatenate": "cat",
    **{f"special_{name}": name for name in ("softmax", "log_softmax", "logsumexp")},
}

SYNONYMS = {
    **_WORDS,
    **{f"{old}_": f"{new}_" for old, new in _WORDS.items()},
    **{f"__{old}__": new for old, new in (_OPERATORS | _OTHER_OPERATORS).items()},
    **{f"__i{old}__": f"{new}_" for old, new in _OPERATORS.items()},
    "__setitem__": "assignment_",
}
"""One name for each operation. That of an operation in place ends with an underscore."""

REFLECTED = {f"__r{old}__": f"__{old}__".replace("__div", "__truediv") for old in _OPERATORS}
"""Operators whose operands come in the wrong order."""

SPECIAL_METHODS = [
    *(name for name in (*SYNONYMS, *REFLECTED) if name.startswith("__")),
    *(
        f"__{name}__"
        for name in (
            "bool",
            "float",
            "int",
            "array",
            "contains",
            "reversed",
            "reduce_ex",
        )
    ),
]

VIEWS = frozenset(
    """view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze permute transpose
    swapaxes swapdims movedim moveaxis t T mT H mH adjoint real select narrow diagonal unfold
    linalg_diagonal split split_with_sizes chunk tensor_split hsplit vsplit dsplit unbind expand
    expand_as broadcast_to contiguous indexing stride storage_offset is_contiguous
    """.split()  # noqa: SIM905
)
"""These are run on a meta tensor with the same layout. Indexing is, if it needs no tensor."""

METADATA = frozenset(
    """numel nelement ndimension element_size itemsize nbytes get_device layout is_cpu is_cuda
    is_meta is_mps is_xpu is_nested is_sparse is_quantized is_complex is_floating_point is_mkldnn
    is_conj is_neg is_signed names result_type new_empty new_full new_ones new_tensor new_zeros
    empty_like full_like ones_like zeros_like rand_like randn_like randint_like
    """.split()  # noqa: SIM905
)
"""These read only the shape, the dtype or the device."""

METADATA_OF_OTHERS = frozenset(("to", "type_as", "view_as", "reshape_as", "expand_as"))
"""These read only that of all their arguments but the first."""

KEEPING_STRIDES = frozenset(
    """to type type_as float double half bfloat16 bool int long cpu cuda clone flip sort scatter
    zeros_like ones_like full_like""".split()  # noqa: SIM905
)
"""Like those of pointwise operations, their results lie in memory in the order of their input."""

GRAPH = frozenset(
    """grad grad_fn is_leaf output_nr register_hook retain_grad retains_grad is_inference backward
    untyped_storage _backward_hooks _base _is_view _version""".split()  # noqa: SIM905
)
"""These concern a tensor's place in the graph."""

STRIDED = frozenset(("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"))
"""These may reach any entry of the memory, even outside their input."""

EXPORTS = frozenset(("numpy", "__array__", "__dlpack__"))
"""These give another library the memory itself, which it may write to unnoticed."""

REBINDING = frozenset(("assigning to data_", "set_", "resize_", "resize_as_"))
"""These give one tensor other memory or another size. Its older views stay as they were."""

ADDRESSES = frozenset(("data_ptr", "storage"))


SAVING_RESULT = {"softmax", "log_softmax", "exp", "sigmoid", "tanh", "relu", "sqrt", "reciprocal"}
"""Common operations whose gradient PyTorch computes from their result."""


def with_reduction(keywords: dict[str, Any]) -> dict[str, Any]:
    """A loss's keywords, with `reduction` in place of the older `size_average` and `reduce`."""
    averages, reduces = keywords["size_average"], keywords.get("reduce")
    others = {x: y for x, y in keywords.items() if x not in ("size_average", "reduce")}
    if averages is None and reduces is None:
        return others
    reduction = "mean" if averages is None or averages else "sum"
    return others | {"reduction": reduction if reduces is None or reduces else "none"}
