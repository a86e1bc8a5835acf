"""Every case, with its target. To add one, write its problem in `problems.py` and a line here."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from benchmarks import cards, plain_code, problems, small_gpt, trainers, whole_model
from benchmarks.inputs import (
    BIG_VOCABULARY,
    CPU,
    EVERYDAY,
    GPT2,
    LOGITS_32K,
    LOGITS_128K,
    LONG,
    NARROW,
    TINY_CALL,
    WIDE,
    Shape,
)

# Its faster memory lowers the floor of a long row more than any kernel's time.
ON_H200 = torch.cuda.is_available() and "H200" in torch.cuda.get_device_name()


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    problem: Callable[[Shape], problems.Problem]
    ratio: float | str | None  # the most time: a multiple of the floor, or a peer's name
    gib: float | str | None = None  # the highest peak above the inputs, or a peer's name
    error: dict[str, float | str] = field(default_factory=dict)  # the most, or a peer's name
    without: tuple[str, ...] = ()  # peers that would not fit on the card

    @property
    def is_estimate(self):
        return self.name.startswith("estimate/")

    @property
    def is_brief(self):
        """Whether a call is so short that launching it may take longer than running it."""
        return self.name.startswith("dense/") or self.shape.tokens <= 512


def _cross_entropy(name, shape, ratio, gib=None, **options):
    return Case(f"ce/{name}", shape, partial(problems.cross_entropy, **options), ratio, gib)


def _headline(name, shape, ratio, gib, without=()):
    error = {"dH": 4e-3, "dW": 4e-3}
    return Case(f"ce/{name}", shape, problems.cross_entropy, ratio, gib, error, without)


def _budget(budget, ratio, gib):
    """It sums more chunks in bf16 than the default does, and must stay more exact than eager."""
    problem = partial(problems.cross_entropy, memory_budget=budget)
    return Case(f"ce/budget-{budget}", WIDE, problem, ratio, gib, {"dW": "eager"})


def _skipping(name, shape, quarter_ratio, compiled_ratio):
    """Most tokens cannot change the gradient. The floor is still that of all the tokens."""
    logprobs = partial(problems.logprobs, grad=True, share=0.25)
    policy = partial(problems.policy, kl_coef=0.0, share=0.25)
    masked = partial(problems.inside_compile, problem=partial(problems.cross_entropy, masked=True))
    yield Case(f"skip/logprobs-{name}", shape, logprobs, quarter_ratio)
    yield Case(f"skip/policy-{name}", shape, policy, quarter_ratio)
    yield Case(f"skip/compiled-{name}", shape, masked, compiled_ratio)


def _accumulation(name, shape, ratio, gib, **options):
    problem = partial(problems.accumulation, **options)
    return Case(f"accumulate/{name}", replace(shape, tokens=2_048), problem, ratio, gib)


def _logprobs(name, shape, ratio, gib, grad):
    problem = partial(problems.logprobs, grad=grad)
    return Case(f"logprobs/{name}", shape, problem, ratio, gib, {"value": 2e-4})


def _sampled(name, shape, ratio=None, gib=None, problem=problems.cross_entropy, **options):
    """An estimate of the gradient. Eager PyTorch runs only where its error is the target."""
    error = dict.fromkeys(("dH", "dW"), "eager") if ratio else {}
    without = ("compile",) if ratio else ("compile", "eager")
    problem = partial(problem, **{"samples": 512} | options)
    return Case(f"estimate/{name}", shape, problem, ratio, gib, error, without)


def _int8_logprobs(name, shape, ratio):
    problem = partial(problems.logprobs, grad=False, precision="int8")
    return Case(f"int8/logprobs-{name}", shape, problem, ratio, 0.9, {"value": 2e-3})


def _int8(name, shape, ratio, gib, samples=None):
    problem = partial(problems.cross_entropy, samples=samples, precision="int8")
    error = dict.fromkeys(("dH", "dW"), 8e-3 if samples else 4e-3)
    return Case(f"int8/{name}", shape, problem, ratio, gib, error)


def _divergence(kind, wide_ratio, narrow_ratio):
    problem = partial(problems.divergence, kind=kind)
    yield Case(f"distill/{kind}-wide", WIDE, problem, wide_ratio, 2.6)
    yield Case(f"distill/{kind}-narrow", NARROW, problem, narrow_ratio, 2.0)


def _tiled_as(card):
    problem = partial(cards.cross_entropy, card=card)
    yield Case(f"tiling/{card}-wide", WIDE, problem, 1.12)
    yield Case(f"tiling/{card}-narrow", NARROW, problem, 1.20)


def _everyday(name, shape, ratio, problem=problems.cross_entropy, **options):
    problem = partial(problems.against_compile, problem=partial(problem, **options))
    return Case(f"everyday/{name}", shape, problem, ratio)


def _host_time(name, ratio, problem):
    """A tiny call of any loss, against `torch.compile` of the plain cross-entropy."""
    problem = partial(problems.against_compile, problem=problem, like=problems.cross_entropy)
    return Case(f"everyday/tiny-{name}", TINY_CALL, problem, ratio)


def _masked_or_not(shape):
    name = f"{shape.tokens}x{shape.width}x{shape.classes}"
    yield _everyday(name, shape, 1.00)
    yield _everyday(f"{name}-masked", shape, 1.00, masked=True)


def _model(name, sequences, length, ratio, gib):
    shape = replace(NARROW, tokens=sequences * length)
    return Case(f"model/{name}", shape, partial(whole_model.qwen3, sequences=sequences), ratio, gib)


def _lazy(step, ratio=None, gib=None):
    problem = partial(whole_model.from_logits, sequences=4, step=step)
    return Case(f"lazy/{step}", replace(NARROW, tokens=4 * 2_048), problem, ratio, gib)


def _trainer(name, trainer, **options):
    problem = partial(trainers.problem, trainer=trainer, **options)
    return Case(f"trainer/{name}", replace(NARROW, tokens=8_192), problem, 1.00, "floor")


def _plain(code, wide, narrow=None, tokens=None):
    """Each target is a ratio and a peak, or None to leave that shape out."""
    problem, name = partial(plain_code.problem, code=code), code.__name__.replace("_", "-")
    for label, shape, target in ("wide", WIDE, wide), ("narrow", NARROW, narrow):
        if target is not None:
            shape = replace(shape, tokens=tokens or shape.tokens)
            yield Case(f"plain/{name}-{label}", shape, problem, *target)


def _plain_host_time(code, ratio):
    def problem(shape):
        found = plain_code.problem(shape, code)
        floor = problems.against_compile(shape, problems.cross_entropy).make_floor
        return replace(found, make_floor=floor)

    return Case(f"everyday/tiny-plain-{code.__name__.replace('_', '-')}", TINY_CALL, problem, ratio)


def _dense(name, shape, one_kernel_ratio):
    nothing = 0.01  # a few numbers for each token
    one_gradient = round(shape.tokens * shape.classes * shape.dtype.itemsize / 2**30 + nothing, 2)
    yield Case(
        f"dense/one-kernel-{name}", shape, problems.dense_one_kernel, one_kernel_ratio, one_gradient
    )
    yield Case(f"dense/autograd-{name}", shape, problems.dense, 1.35, one_gradient)
    yield Case(f"dense/forward-{name}", shape, partial(problems.dense, grad=False), 0.52, nothing)
    yield Case(f"dense/overwrite-{name}", shape, problems.dense_overwritten, None, nothing)


CASES = [
    _headline("wide", WIDE, 1.05, 1.6),
    _headline("narrow", NARROW, 1.05, 1.6),
    _headline("big-vocabulary", BIG_VOCABULARY, 1.03, 2.3),
    _headline("long", LONG, 1.05, 3.4, without=("eager",)),
    _cross_entropy("softcap", BIG_VOCABULARY, 1.08, softcap=30.0),
    Case("ce/extras", WIDE, problems.cross_entropy_with_extras, 1.08),
    _cross_entropy("smoothing", WIDE, 1.20, label_smoothing=0.1),
    _cross_entropy("fp16", replace(WIDE, dtype=torch.float16), 1.20),
    _cross_entropy("half-masked", WIDE, 0.56, masked=True),
    _cross_entropy("frozen", WIDE, 1.05, frozen=True),
    _cross_entropy("gpt2", GPT2, "compile"),
    _cross_entropy("few-tokens", replace(WIDE, tokens=512), "compile"),
    _cross_entropy("budget", WIDE, 1.45, 1.4, memory_budget="384MiB"),
    _budget("512MiB", 1.15, 1.5),
    *_skipping("wide", WIDE, 0.60, 0.58),
    *_skipping("narrow", NARROW, 0.62, 0.60),
    *(case for card in cards.CARDS for case in _tiled_as(card)),
    _accumulation("wide", WIDE, 1.06, 0.7),
    _accumulation("narrow", NARROW, 1.12, 0.7),
    _accumulation("autocast-wide", WIDE, 1.25, 1.7, autocast=True),
    _accumulation("autocast-narrow", NARROW, 1.30, 1.0, autocast=True),
    _logprobs("no-grad-wide", WIDE, 1.07, 0.1, grad=False),
    _logprobs("no-grad-narrow", NARROW, 1.10, 0.1, grad=False),
    _logprobs("grad-wide", WIDE, 1.05, 3.3, grad=True),
    _logprobs("grad-narrow", NARROW, 1.55, 1.6, grad=True),
    Case("support/64-wide", WIDE, partial(problems.support, kept=64), 0.12, 1.3),
    Case("support/64-narrow", NARROW, partial(problems.support, kept=64), 0.16, 0.6),
    Case("support/512-wide", WIDE, partial(problems.support, kept=512), 0.45),
    Case("support/512-narrow", NARROW, partial(problems.support, kept=512), 0.45),
    Case("policy/wide", WIDE, problems.policy, 1.06, 2.2),
    Case("policy/narrow", NARROW, problems.policy, 1.15, 1.6),
    Case("policy/entropy", WIDE, partial(problems.policy, entropy_coef=0.01), 1.20),
    Case("sample/64", replace(WIDE, tokens=64), problems.sample, "compile"),
    Case("sample/8192", WIDE, problems.sample, "compile"),
    *_divergence("kl", 1.12, 1.35),
    *_divergence("reverse-kl", 1.12, 1.35),
    *_divergence("jsd", 1.25, 1.65),
    *_divergence("total-variation", 1.25, 1.65),
    Case("distill/hard-and-soft-wide", WIDE, problems.hard_and_soft, 1.14, 2.6),
    Case("distill/hard-and-soft-narrow", NARROW, problems.hard_and_soft, 1.43, 2.0),
    Case("distill/top-k", WIDE, problems.top_k_divergence, 1.15),
    _sampled("wide", WIDE, 0.60, 1.4),
    _sampled("narrow", NARROW, 0.80, 0.7),
    _sampled("big-vocabulary", BIG_VOCABULARY),
    _sampled("long", LONG),
    _sampled("logprobs", WIDE, problem=problems.logprobs, grad=True),
    _sampled("frozen", WIDE, frozen=True),
    _sampled("flat", WIDE, flat=True),
    _sampled("wide-128", WIDE, samples=128),
    _int8_logprobs("wide", WIDE, 0.66),
    _int8_logprobs("big-vocabulary", BIG_VOCABULARY, 0.73),
    _int8_logprobs("narrow", NARROW, 0.78),
    _int8("ce-wide", WIDE, 0.92, 2.8),
    _int8("sampled-wide", WIDE, 0.45, 1.9, samples=512),
    _int8("sampled-narrow", NARROW, 0.70, 1.0, samples=512),
    *_dense("128k", LOGITS_128K, "quack" if ON_H200 else 1.14),
    *_dense("32k", LOGITS_32K, 1.05),
    Case("dense/soft", replace(LOGITS_32K, tokens=8_192), problems.dense_soft, 1.35),
    _everyday("tiny", TINY_CALL, 1.2),
    _host_time("z-loss", 1.6, problems.z_loss),
    _host_time("logprobs", 1.5, partial(problems.logprobs, grad=True)),
    _host_time("kl", 1.8, partial(problems.divergence, kind="kl")),
    _host_time("compiled", 1.8, partial(problems.inside_compile, problem=problems.cross_entropy)),
    _everyday("tiny-policy", TINY_CALL, 2.0, problems.policy),
    _everyday("tiny-sampled", TINY_CALL, 2.0, samples=512),
    *(case for shape in EVERYDAY for case in _masked_or_not(shape)),
    Case("everyday/varying", EVERYDAY[2], problems.varying_tokens, 1.00),
    _model("qwen3-0.6b", 4, 2_048, 0.91, 17.2),
    _model("1x1024", 1, 1_024, 1.00, 2.6),
    _model("2x2048", 2, 2_048, 1.00, 9.3),
    *_plain(plain_code.logprobs, (1.06, 3.3), (1.48,)),
    *_plain(plain_code.last_quarter, (0.30, 1.7), (0.35,)),
    *_plain(plain_code.masked_afterwards, (0.60,), (0.62,)),
    *_plain(plain_code.logged, (1.08,), (1.15,)),
    *_plain(plain_code.z_loss, (1.10, 3.3), (1.50,)),
    *_plain(plain_code.hard_and_soft, (1.45, 4.0)),
    *_plain(plain_code.jsd, (2.3, 4.2), (4.3, 4.2), tokens=8_192),
    *_plain(plain_code.skewed_kl, (2.0, 4.2), (3.0, 4.2), tokens=8_192),
    *_plain(plain_code.sorted_l1, None, (35, 4.5), tokens=8_192),
    _plain_host_time(plain_code.cross_entropy, 1.8),
    _plain_host_time(plain_code.logprobs, 2.6),
    _lazy("policy", 0.66, 18.0),
    _lazy("dpo"),
    _lazy("smoothing"),
    _lazy("evaluation"),
    _trainer("sft", trainers.sft),
    _trainer("sft-checkpointing", trainers.sft, gradient_checkpointing=True),
    _trainer("dpo", trainers.dpo),
    _trainer("grpo", trainers.grpo),
    _trainer("gkd", trainers.gkd),
    Case("trainer/nanogpt", Shape(8_192, 768, 50_304), small_gpt.problem, 1.00, "floor"),
    Case("cpu", CPU, problems.cross_entropy, 1.10, round(200 / 1024, 3)),
]
