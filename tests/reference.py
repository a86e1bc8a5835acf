"""Made-up inputs, the losses in plain PyTorch, and the one test of accuracy.

    problem = make(place, dtype=torch.bfloat16, softcap=30.0)
    check(tokenloss.logprobs, reference.logprobs, problem, problem.target, temperature=0.7)

`check` gives the same arguments to our function and to a formula on materialised logits, and
compares every result and every gradient.
"""

import dataclasses
import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import tokenloss

# In place of the `place` fixture, for what does not depend on the backend.
HERE = SimpleNamespace(device="cuda" if torch.cuda.is_available() else "cpu", backend="auto")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The spread of the logits, and their centre.
KINDS = {"flat": (0.5, 0.0), "peaked": (4.0, 0.0), "negative": (2.0, -100.0)}
ALLOWANCE = 1.5
NEARBY_DRAWS = 16
FLOAT64_GAIN = torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps


# Inputs


@dataclasses.dataclass
class Problem:
    """What the logits are made of, the options of `linear` or `dense`, and a target per token."""

    tensors: dict  # "logits"; or "hidden", "weight" and perhaps "bias", "down" and "up"
    options: dict
    target: torch.Tensor

    def lazy(self):
        """The logits as the library takes them."""
        tensors = self.tensors
        if "logits" in tensors:
            return tokenloss.dense(tensors["logits"], **self.options)
        low_rank = (tensors["down"], tensors["up"]) if "up" in tensors else None
        head = tensors["hidden"], tensors["weight"], tensors.get("bias")
        return tokenloss.linear(*head, low_rank=low_rank, **self.options)

    def full(self):
        """The logits as eager code has them: matmuls in their own dtype, the rest in fp32."""
        tensors = self.tensors
        if "logits" in tensors:
            logits = tensors["logits"]
        else:
            logits = F.linear(tensors["hidden"], tensors["weight"], tensors.get("bias"))
        if "up" in tensors:
            logits = logits + F.linear(tensors["down"], tensors["up"])
        logits = widen(logits[..., : self.options.get("vocab_size")])
        if "scale" in self.options:
            logits = logits * self.options["scale"]
        softcap = self.options.get("softcap")
        return logits if softcap is None else softcap * torch.tanh(logits / softcap)

    def replace(self, **tensors):
        """The same problem with other tensors, which keep their strides."""
        leaves = {
            name: tensor.detach().requires_grad_(self.tensors.get(name, tensor).requires_grad)
            for name, tensor in tensors.items()
        }
        return dataclasses.replace(self, tensors=self.tensors | leaves)

    def uniform(self, low=0.0, high=1.0, *, shape=None, seed=1):
        """Seeded fp32 numbers on the problem's device, one per token unless told otherwise."""
        shape = self.target.shape if shape is None else shape
        unit = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
        return (low + (high - low) * unit).to(self.target.device)

    def mask(self):
        """About two tokens in three."""
        return self.uniform(seed=2) < 2 / 3

    def ignoring(self, ignore_index=-100):
        """The target, with a quarter of it ignored."""
        shuffled = self.uniform(seed=3).flatten().argsort().view_as(self.target)
        return self.target.masked_fill(shuffled % 4 == 3, ignore_index)


def interpreted(place):
    """Triton's interpreter takes about 40 ms for each token."""
    return place.backend == "triton" and place.device == "cpu"


def make(
    place,
    source="linear",
    dtype=torch.float32,
    kind="peaked",
    *,
    tokens=None,
    width=32,
    classes=301,
    bias=False,
    rank=0,
    frozen=(),
    seed=0,
    **options,
):
    """A seeded `Problem`. Every other target is its row's likeliest class; the rest are random.

    By default the classes span two slabs of a forced schedule and, outside the interpreter, the
    tokens several chunks.
    """
    if tokens is None:
        tokens = (2, 3) if interpreted(place) else (3, 11)
    generator = torch.Generator(place.device).manual_seed(seed)
    spread, centre = KINDS[kind]

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=place.device)

    if source == "dense":
        tensors = {"logits": centre + spread * normal(*tokens, classes)}
    else:
        hidden, weight = normal(*tokens, width), normal(classes, width) * spread / width**0.5
        if centre:
            hidden[..., 0], weight[:, 0] = 10.0, centre / 10.0
        tensors = {"hidden": hidden, "weight": weight}
        if bias:
            tensors["bias"] = normal(classes)
        if rank:
            tensors |= {"down": normal(*tokens, rank), "up": normal(classes, rank) / rank**0.5}
    tensors = {
        name: tensor.to(dtype).requires_grad_(name not in frozen)
        for name, tensor in tensors.items()
    }
    vocab_size = options.get("vocab_size") or classes
    target = torch.randint(vocab_size, tokens, generator=generator, device=place.device)
    problem = Problem(tensors, {"backend": place.backend, **options}, target)
    with torch.no_grad():
        target.view(-1)[1::2] = problem.full().argmax(-1).view(-1)[1::2]
    return problem


def given(place, logits, target, source="dense", dtype=torch.float32, **options):
    """A `Problem` with exactly these [N, V] logits. As a head, hidden rows are one-hot."""
    logits = torch.as_tensor(logits, device=place.device).to(dtype)
    tensors = {"logits": logits}
    if source == "linear":
        count, width = len(logits), 8 * math.ceil(len(logits) / 8)
        forbidden = logits.isneginf().all(0)  # 0 * inf is NaN, so these go in a bias
        tensors = {
            "hidden": torch.eye(count, width).to(logits),
            "weight": F.pad(logits.masked_fill(forbidden, 0).T, (0, width - count)).contiguous(),
        }
        if forbidden.any():
            tensors["bias"] = torch.zeros_like(logits[0]).masked_fill(forbidden, -math.inf)
    tensors = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    target = torch.as_tensor(target, device=place.device)
    return Problem(tensors, {"backend": place.backend, **options}, target)


# Formulas, on materialised logits


def widen(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def tempered(logits, temperature):
    temperature = temperature[..., None] if torch.is_tensor(temperature) else temperature
    return widen(logits) / temperature


def live_tokens(logits, target=None, mask=None, ignore_index=-100):
    live = torch.ones(logits.shape[:-1], dtype=torch.bool, device=logits.device)
    if target is not None:
        live = live & (target.long() != ignore_index)
    return live if mask is None else live & (mask.reshape(live.shape) != 0)


def reduce(losses, live, reduction="mean", normalizer=None):
    losses = losses.where(live, 0)
    if reduction == "none":
        return losses
    divisor = 1 if reduction == "sum" else live.sum() if normalizer is None else normalizer
    return losses.sum() / (divisor if live.any() else 1)


def token_stats(
    logits, target=None, *, stats=(), ids=None, mask=None, ignore_index=-100, temperature=1.0
):
    live = live_tokens(logits, target, mask, ignore_index)
    logits = tempered(logits, temperature)
    log_probs = logits.log_softmax(-1)
    fields = {"logsumexp": logits.logsumexp(-1)}
    if target is not None:
        fields["logprob"] = log_probs.gather(-1, target.long().where(live, 0)[..., None])[..., 0]
    if "entropy" in stats:
        fields["entropy"] = -(log_probs.exp() * log_probs.where(log_probs.isfinite(), 0)).sum(-1)
    if "mean_logit" in stats:
        fields["mean_logit"] = logits.mean(-1)
    fields = {name: field.where(live, 0) for name, field in fields.items()}
    if "argmax" in stats:
        fields["argmax"] = logits.argmax(-1).where(live, -1)
    if ids is not None:
        wanted = live[..., None] & (ids >= 0)
        fields["id_logprobs"] = log_probs.gather(-1, ids.long().where(wanted, 0)).where(wanted, 0)
    return fields


def logprobs(logits, target, **options):
    return token_stats(logits, target, **options)["logprob"]


def cross_entropy(
    logits,
    target,
    *,
    mask=None,
    token_weight=None,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    normalizer=None,
    label_smoothing=0.0,
    z_loss=0.0,
    temperature=1.0,
    shift=False,
    return_stats=(),
):
    live = live_tokens(logits, target, mask, ignore_index)
    logits, target = tempered(logits, temperature), target.long().where(live, 0)
    if shift:
        logits, target, live = logits[..., :-1, :], target[..., 1:], live[..., 1:]
        token_weight = None if token_weight is None else token_weight[..., 1:]
    losses = F.cross_entropy(
        logits.reshape(-1, logits.shape[-1]),
        target.reshape(-1),
        weight=None if weight is None else weight.to(logits.dtype),
        label_smoothing=label_smoothing,
        reduction="none",
    ).reshape(target.shape)
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(-1) ** 2
    if token_weight is not None:
        losses = losses * token_weight
    if weight is not None and normalizer is None:
        normalizer = weight.to(logits.dtype)[target].where(live, 0).sum()
    loss = reduce(losses, live, reduction, normalizer)
    if not return_stats:
        return loss
    return loss, token_stats(logits.detach(), target, stats=return_stats, mask=live)


# Accuracy


def run(function, *args, upstream=None, autocast=None, materialize=False, **kwargs):
    """Call `function` and backpropagate. Returns its results and the inputs' gradients by name.

    A lone result is "value", the parts of a tuple "0" and "1.entropy", and gradients "d_hidden"
    (of the first `Problem`), "d_1" (of a positional tensor) or "d_token_weight".
    `upstream` is the gradient of every result; by default it is random, of either sign.
    """
    inputs = _tensors(args, kwargs)
    device = next(iter(inputs.values())).device

    def unwrap(argument):
        if not isinstance(argument, Problem):
            return argument
        return argument.full() if materialize else argument.lazy()

    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        named = {name: unwrap(argument) for name, argument in kwargs.items()}
        results = _results(function(*map(unwrap, args), **named))

    outputs = [results[name] for name in sorted(results) if results[name].requires_grad]
    leaves = {f"d_{name}": tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if not outputs:
        return results
    generator = torch.Generator().manual_seed(7)
    weights = [
        torch.randn(output.shape, generator=generator).to(output)
        if upstream is None
        else torch.as_tensor(upstream).to(output).expand_as(output)
        for output in outputs
    ]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), weights, allow_unused=True)
    gradients = zip(leaves, gradients, strict=True)
    return results | {name: gradient for name, gradient in gradients if gradient is not None}


def check(ours, formula, *args, upstream=None, autocast=None, less_exact=(), **kwargs):
    """Assert that `ours` is as accurate as eager PyTorch and changes no input; return its `run`.

    Both functions get the same arguments, except that each `Problem` reaches `ours` as `Logits`
    and `formula` as a tensor. Every tensor that requires a gradient has it compared. Results are
    a tensor, or tuples, dicts and dataclasses of tensors.

    Against float64, the error may be `ALLOWANCE` times eager's, plus `rounding_floor`. In a few
    numbers either error is luck, so two more rules use `NEARBY_DRAWS` inputs a rounding or two
    away. Eager's error counts as no less than its root mean square over those. An error of up to
    twice that bound passes only if our own root mean square over those inputs is within it.

    The results named in `less_exact`, which the docs must list, may have twice the error.
    """

    inputs = _tensors(args, kwargs)
    before = {name: tensor.detach().clone() for name, tensor in inputs.items()}
    found = run(ours, *args, upstream=upstream, autocast=autocast, **kwargs)
    assert_identical(inputs, before)
    del before

    def references(args, kwargs):
        shared = {"upstream": upstream, "materialize": True}
        eager = run(formula, *args, autocast=autocast, **shared, **kwargs)
        args, kwargs = _convert(args, kwargs, torch.Tensor.double)
        return run(formula, *args, **shared, **kwargs), eager

    generator = torch.Generator()

    def nudge(tensor):
        tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
        step = 2 * torch.finfo(autocast or tensor.dtype).eps
        return tensor * (1 + step * torch.randn(tensor.shape, generator=generator).to(tensor))

    def eager_error_nearby(name):
        exact, eager = references(*_convert(args, kwargs, nudge))
        error = distance(eager[name], exact[name])
        if found[name].dtype != torch.float64:
            return error
        # In float64 eager is the reference itself: scale down its error in fp32, for both sides.
        # A tiny entropy is lost whole in fp32, which hides that the reference rounds a sum near 1.
        hidden = torch.finfo(torch.float64).eps / 2 if name == "entropy" else 0
        return max(error * 2 * FLOAT64_GAIN, hidden * found[name].numel() ** 0.5)

    def our_error_nearby(name):
        near_args, near_kwargs = _convert(args, kwargs, nudge)
        result = run(ours, *near_args, upstream=upstream, autocast=autocast, **near_kwargs)[name]
        return distance(result, references(near_args, near_kwargs)[0][name])

    def usual(error_nearby, name):
        generator.manual_seed(11)
        return math.hypot(*(error_nearby(name) for _ in range(NEARBY_DRAWS))) / NEARBY_DRAWS**0.5

    exact, eager = references(args, kwargs)
    assert found.keys() == exact.keys(), f"{list(found)} where the formula has {list(exact)}"
    for name, result in found.items():
        layout, expected = ((part.shape, part.dtype) for part in (result, eager[name]))
        assert layout == expected, f"{name} is {layout}, not {expected}"
        assert result.requires_grad == exact[name].requires_grad, f"{name}.requires_grad differs"
        if not result.is_floating_point():  # rounding may decide a near tie either way
            assert ((result == exact[name]) | (result == eager[name])).all(), f"{name} differs"
            continue
        error, floor = distance(result, exact[name]), rounding_floor(result.dtype, exact[name])
        eager_error = distance(eager[name], exact[name])
        if not error <= ALLOWANCE * eager_error + floor:  # otherwise the draws cannot matter
            eager_error = max(eager_error, usual(eager_error_nearby, name))
        eager_error *= 2 if name in less_exact else 1
        bound = ALLOWANCE * eager_error + floor
        if bound < error <= 2 * ALLOWANCE * eager_error + floor and result.dtype != torch.float64:
            error = usual(our_error_nearby, name)
        assert math.isfinite(eager_error), f"the formula's own {name} is not finite"
        assert error <= bound, (
            f"{name}: error {error:.3g}, eager's {eager_error:.3g}, floor {floor:.3g}, "
            f"in a result of size {exact[name].norm():.3g}"
        )
    return found


def distance(result, exact):
    """The Euclidean norm of the error. Equal infinities are no error; a NaN gives NaN."""
    result, exact = result.detach().double(), exact.detach()
    return (result - exact).masked_fill_(result == exact, 0).norm().item()


def rounding_floor(dtype, exact):
    """One rounding to the result's dtype, and eight in the dtype that the arithmetic is done in."""
    stored, working = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32))
    size = exact.detach().nan_to_num(0, 0, 0).norm().item()
    return (stored.eps + 8 * working.eps) / 2 * size + working.tiny * exact.numel() ** 0.5


def assert_identical(found, expected):
    """Equal to the last bit, for tensors or for what `run` returns."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def _tensors(args, kwargs):
    tensors = {}
    for key, argument in [*enumerate(args), *kwargs.items()]:
        if isinstance(argument, Problem):
            prefix = "" if key == 0 else f"{key}."
            tensors |= {prefix + name: tensor for name, tensor in argument.tensors.items()}
        elif torch.is_tensor(argument):
            tensors[f"{key}_" if key in tensors else str(key)] = argument  # two are called weight
    return tensors


def _convert(args, kwargs, change):
    """Apply `change` to every floating input."""

    def convert(argument):
        if isinstance(argument, Problem):
            tensors = argument.tensors.items()
            return argument.replace(**{name: change(tensor.detach()) for name, tensor in tensors})
        if not (torch.is_tensor(argument) and argument.is_floating_point()):
            return argument
        return change(argument.detach()).requires_grad_(argument.requires_grad)

    return tuple(map(convert, args)), {name: convert(value) for name, value in kwargs.items()}


def _results(result, name=""):
    if result is None or isinstance(result, float):
        return {}
    if torch.is_tensor(result):
        return {name or "value": result}
    if dataclasses.is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    found = {}
    for key, part in result.items() if isinstance(result, dict) else enumerate(result):
        found |= _results(part, f"{name}.{key}" if name else str(key))
    return found
