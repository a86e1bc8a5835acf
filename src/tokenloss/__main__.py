"""Time, peak memory and error beside plain PyTorch's, for a head or for a whole model."""

import argparse
import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

import tokenloss
from tokenloss import _measure
from tokenloss._measure import GIB
from tokenloss._model_steps import LOSSES, Loss, ModelSteps

Result = TypeVar("Result")

# Tokens, hidden width and vocabulary, like Llama 3.2 1B's on a GPU and SmolLM2 135M's on a CPU.
_DEFAULTS = {"cuda": (8192, 2048, 128_256), "cpu": (1024, 576, 49_152)}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}; give a whole number above 0, such as 4096")
    return int(text)


def _setup(device: torch.device, dtype: torch.dtype) -> str:
    """What a bug report needs to say about this machine."""
    versions = {"tokenloss": tokenloss.__version__}
    for name in "torch", "triton", "transformers":
        for found in importlib.metadata.distributions(name=name):
            versions.setdefault(name, found.version)
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{_measure.device_name(device)}, {dtype}; {listed}"


def _host_bytes() -> float:
    if sys.platform == "win32":
        return float("inf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _if_it_fits(call: Callable[[], Result], device: torch.device, needs: int) -> Result | None:
    """What `call` returns, or None if the device has too little memory for about `needs` bytes."""
    # A CPU cannot be left to find out: the system would swap, or kill the process.
    if device.type == "cpu" and needs > _host_bytes() / 2:
        return None
    try:
        return call()
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            return None
        raise


class _Side(NamedTuple):
    """A row of the table: PyTorch's or tokenloss's."""

    name: str
    step: Callable[[], Any]
    errors: Callable[[Any], list[str]]  # from what `step` returns
    needs: int  # about how many bytes


def _print_rows(device: torch.device, *sides: _Side) -> None:
    """The sides are timed in turns, so that a change in the machine's speed affects both."""

    def memory_and_errors(side: _Side) -> list[str]:
        errors = side.errors(side.step())
        return [f"{_measure.peak_bytes(side.step, device) / 2**20:,.1f} MiB", *errors]

    cells = {
        side.name: _if_it_fits(functools.partial(memory_and_errors, side), device, side.needs)
        for side in sides
    }
    times = _measure.median_ms({x.name: x.step for x in sides if cells[x.name]}, device, rounds=3)
    for name, row in cells.items():
        print(_line(name, f"{times[name]:,.1f} ms", *row) if row else f"{name:<10}  out of memory")


def _line(name: str, *cells: str) -> str:
    return f"{name:<10}" + "".join(f"{cell:>13}" for cell in cells)


def _report_head(hidden: Tensor, weight: Tensor, target: Tensor) -> None:
    device, tokens, classes = hidden.device, len(hidden), len(weight)
    inputs = {"dH": hidden.requires_grad_(), "dW": weight.requires_grad_()}
    loss_scale = torch.tensor(1024.0 if hidden.dtype == torch.float16 else 1.0, device=device)

    def plain(hidden: Tensor, weight: Tensor, rows: slice = slice(None)) -> Tensor:
        logits = F.linear(hidden, weight).to(torch.promote_types(hidden.dtype, torch.float32))
        return F.cross_entropy(logits, target[rows], reduction="sum") / tokens

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return tokenloss.cross_entropy(tokenloss.linear(hidden, weight), target)

    input_bytes = hidden.nbytes + weight.nbytes
    reference = functools.partial(_measure.reference, plain, inputs, classes, loss_scale)
    exact = _if_it_fits(reference, device, 6 * input_bytes) or {}

    def errors(results: dict[str, Tensor]) -> list[str]:
        found = _measure.errors(results, exact)
        return [f"{found[name]:.1e}" if found else "-" for name in ("value", *inputs)]

    def side(name: str, loss: Callable[..., Tensor], logits_bytes: int) -> _Side:
        step = functools.partial(_measure.value_and_gradients, loss, inputs, loss_scale)
        return _Side(name, step, errors, logits_bytes + input_bytes)

    print(_line("", "time", "peak memory", "loss error", "dH error", "dW error"), flush=True)
    # PyTorch holds three fp32 copies of the logits.
    _print_rows(device, side("PyTorch", plain, 12 * tokens * classes), side("tokenloss", ours, 0))
    precise = "float64" if hidden.dtype == torch.float32 else "float32"
    print("\nMemory is above the inputs, and includes the gradients dH (hidden) and dW (weight).")
    print(f"Errors are against the same formula in {precise}.")
    print("The loss's error is absolute. Those of dH and dW are relative.")


def _report_model(parser: argparse.ArgumentParser, name: str, tokens: int) -> None:
    device, dtype = _measure.training_setup()
    if tokens < 2:
        parser.error(f"argument --tokens: got {tokens}; a model needs at least 2")
    try:
        steps = ModelSteps(name, tokens, device, dtype)
    except ImportError as error:
        fix = ". Install it with: pip install transformers" if error.name == "transformers" else ""
        parser.error(f"argument --model: {error}{fix}")
    except Exception as error:  # Each library that reads a checkpoint has its own errors.
        reason = str(error).strip().partition("\n")[0]
        if not os.path.isdir(name):
            reason = f"it is not a folder, and the Hugging Face Hub's client says: {reason}"
        parser.error(
            f"argument --model: cannot load {name!r}: {reason}\n"
            "Give the folder or the name of a causal language model."
        )
    sequences, length = steps.tokens.shape
    print(f"{name}, forward and backward: {sequences} x {length:,} tokens")
    print(_setup(device, dtype))

    def side(name: str, model: Any, loss: Loss) -> _Side:
        is_stock = model is steps.stock
        step = functools.partial(steps.run, model, loss)
        errors = functools.partial(steps.errors, is_stock)
        return _Side(name, step, errors, steps.logits_bytes if is_stock else 0)

    for title, loss in LOSSES.items():
        steps.reset()
        print(f"\n{title}")
        print(_line("", "time", "peak memory", "loss error", "grad error"), flush=True)
        sides = side("PyTorch", steps.stock, loss), side("tokenloss", steps.enabled, loss)
        _print_rows(device, *sides)
        print(f"tokenloss.hf.status: {tokenloss.hf.status(steps.enabled)}")
    print("\nMemory is above the weights, and includes their gradients.")
    print("PyTorch holds several copies of the logits, so the saving can exceed their size.")
    print(
        "Errors are relative to PyTorch's step in the same precision, so they include its rounding."
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Parse the command line and print the table."""
    device, dtype = _measure.training_setup()
    parser = argparse.ArgumentParser("python -m tokenloss", description=__doc__)
    tokens, width, classes = _DEFAULTS[device.type]
    add = functools.partial(parser.add_argument, type=_positive)
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a causal transformers model's name or folder, to measure whole",
    )
    add("--tokens", default=tokens, metavar="N", help=f"tokens in a batch (default: {tokens})")
    add("--hidden", metavar="H", help=f"width of the hidden states (default: {width})")
    add("--vocab", metavar="V", help=f"classes in the vocabulary (default: {classes})")
    arguments = parser.parse_args(argv)
    tokens, width, classes = arguments.tokens, arguments.hidden or width, arguments.vocab or classes
    if arguments.model is not None:
        if arguments.hidden or arguments.vocab:
            parser.error("--hidden and --vocab come from the model; leave them out with --model")
        _report_model(parser, arguments.model, tokens)
        return
    if not 2 <= classes <= 2**24:  # the most that torch.multinomial draws targets from
        parser.error(f"argument --vocab: got {classes}; give a number from 2 to {2**24}")

    input_bytes = (tokens + classes) * width * dtype.itemsize
    make_head = functools.partial(_measure.realistic_head, tokens, width, classes, dtype, device)
    head = _if_it_fits(make_head, device, input_bytes)
    if head is None:
        parser.error(
            f"the inputs alone ({input_bytes / GIB:,.1f} GiB) do not fit in memory; "
            "lower --tokens, --hidden or --vocab"
        )
    print(f"Cross-entropy, forward and backward: {tokens:,} tokens, width {width:,}, ", end="")
    print(f"{classes:,} classes\n{_setup(device, dtype)}\n")
    _report_head(*head)


if __name__ == "__main__":
    main()
