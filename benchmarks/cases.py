"""Every case, with its target. To add one, write its problem in `problems.py` and a line here.

They run in this order, so a run that is cut short loses the last ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from benchmarks import cards, plain_code, problems, small_gpt, trainers, whole_model
from benchmarks.inputs import (
    BIG_VOCABULARY,
    CPU,
    GPT2,
    LOGITS_32K,
    LOGITS_128K,
    LOGITS_ODD,
    LONG,
    NARROW,
    QWEN3,
    TINY_CALL,
    WIDE,
    Shape,
)


@dataclass(frozen=True)
class Case:
    name: str
    about: str  # for the page
    shape: Shape
    problem: Callable[[Shape], problems.Problem]
    ratio: float | str | None = None  # the most time: a multiple of the floor, or a peer's name
    gib: float | str | None = None  # the highest peak above the inputs, or a peer's name
    error: dict[str, float | str] = field(default_factory=dict)  # the most, or a peer's name
    # Those of a default run: the two fastest, unless another case has them on the same work, and
    # `eager` where its memory or its error is wanted.
    peers: tuple[str, ...] = ()
    without: tuple[str, ...] = ()  # peers that would not fit on the card
    is_default: bool = True

    @property
    def is_estimate(self):
        return self.name.startswith("estimate/")

    @property
    def is_brief(self):
        """Whether a call is so short that launching it may take longer than running it."""
        return self.name.startswith("dense/") or self.shape.tokens <= 512

    @property
    def has_compiled_floor(self):
        return self.name.startswith(("everyday/", "trainer/nanogpt"))

    @property
    def rounds(self):
        """Python's time varies far more than the GPU's, so it needs more turns."""
        waits = self.name.startswith(("everyday/", "support/", "model/1x", "trainer/nanogpt"))
        return 15 if waits or self.is_brief else 3

    def beside(self, *peers):
        return replace(self, peers=peers)


def _extras(*cases):
    return [replace(case, is_default=False) for case in cases]


def _cross_entropy(name, about, shape, *targets, **options):
    return Case(f"ce/{name}", about, shape, partial(problems.cross_entropy, **options), *targets)


def _headline(name, about, shape, ratio, gib):
    return _cross_entropy(name, about, shape, ratio, gib, {"dH": 4e-3, "dW": 4e-3})


def _trainer(name, about, trainer, **options):
    problem = partial(trainers.problem, trainer=trainer, **options)
    return Case(f"trainer/{name}", about, QWEN3, problem, 1.00, "floor")


def _model(name, sequences, length, ratio, gib):
    shape = replace(QWEN3, tokens=sequences * length)
    about = f"its own loss, {sequences} x {length:,} tokens"
    problem = partial(whole_model.qwen3, sequences=sequences)
    return Case(f"model/{name}", about, shape, problem, ratio, gib)


def _lazy(step, about, *targets):
    problem = partial(whole_model.from_logits, sequences=4, step=step)
    return Case(f"lazy/{step}", about, QWEN3, problem, *targets)


def _plain(code, about, wide, narrow=None, tokens=None, peers=("eager", "compile")):
    """Each target is a ratio and a peak, or None to leave that shape out."""
    problem, name = partial(plain_code.problem, code=code), code.__name__.replace("_", "-")
    for label, shape, target in ("wide", WIDE, wide), ("narrow", NARROW, narrow):
        if target is not None:
            case = Case(f"plain/{name}-{label}", about, shape, problem, *target)
            case = replace(case, shape=replace(shape, tokens=tokens or shape.tokens))
            yield case.beside(*peers if label == "wide" else ["eager"])


def _skipping(name, shape, quarter_ratio, compiled_ratio):
    """Most tokens cannot change the gradient. The floor is still that of all the tokens."""
    logprobs = partial(problems.logprobs, grad=True, share=0.25)
    about = "`logprobs`, of which a quarter get a gradient"
    yield Case(f"skip/logprobs-{name}", about, shape, logprobs, quarter_ratio)
    policy = partial(problems.policy, kl_coef=0.0, share=0.25)
    about = "`policy_loss`, with three quarters of the advantages 0"
    yield Case(f"skip/policy-{name}", about, shape, policy, quarter_ratio)
    masked = partial(problems.inside_compile, problem=partial(problems.cross_entropy, masked=True))
    about = "half masked, inside `torch.compile`"
    yield Case(f"skip/compiled-{name}", about, shape, masked, compiled_ratio)


def _everyday(tokens, width, classes, **options):
    problem = partial(problems.against_compile, problem=partial(problems.cross_entropy, **options))
    name = f"everyday/{tokens}x{width}x{classes}" + "-masked" * bool(options)
    about = "half masked" if options else "`cross_entropy`"
    return Case(name, about, Shape(tokens, width, classes), problem, 1.00, peers=("eager", "quack"))


def _host_time(name, about, ratio, problem, **options):
    """A tiny call of any loss, against `torch.compile` of the plain cross-entropy."""
    problem = partial(problem, **options)
    problem = partial(problems.against_compile, problem=problem, like=problems.cross_entropy)
    return Case(f"everyday/tiny{name}", about, TINY_CALL, problem, ratio, peers=("eager",))


def _logprobs(name, shape, ratio, gib, grad):
    problem = partial(problems.logprobs, grad=grad)
    about = "with gradients" if grad else "without gradients"
    return Case(f"logprobs/{name}", about, shape, problem, ratio, gib, {"value": 2e-4})


def _divergence(name, about, shape, *targets):
    problem = partial(problems.divergence, kind=name.rpartition("-")[0])
    return Case(f"distill/{name}", about, shape, problem, *targets)


def _accumulation(name, about, shape, *targets, **options):
    problem, shape = partial(problems.accumulation, **options), replace(shape, tokens=2_048)
    return Case(f"accumulate/{name}", about, shape, problem, *targets)


def _sampled(name, about, shape, ratio=None, gib=None, **options):
    """An estimate of the gradient. Eager PyTorch runs only where its error is the target."""
    problem = partial(problems.cross_entropy, **{"samples": 512} | options)
    case = Case(f"estimate/{name}", about, shape, problem, ratio, gib, without=("compile",))
    return replace(case, error={"dH": "eager", "dW": "eager"}, peers=("eager",)) if ratio else case


def _int8_logprobs(name, shape, ratio):
    problem = partial(problems.logprobs, grad=False, precision="int8")
    about = "logprobs without gradients"
    return Case(f"int8/logprobs-{name}", about, shape, problem, ratio, 0.9, {"value": 2e-3})


def _int8(name, about, ratio, gib, samples=None):
    problem = partial(problems.cross_entropy, samples=samples, precision="int8")
    error = dict.fromkeys(("dH", "dW"), 8e-3 if samples else 4e-3)
    return Case(f"int8/{name}", about, WIDE, problem, ratio, gib, error)


def _dense(name, about, shape, problem, ratio=None, gradients=1):
    nothing = 0.01  # a few numbers for each token
    gib = round(gradients * shape.tokens * shape.classes * 2 / 2**30 + nothing, 2)
    return Case(f"dense/{name}", about, shape, problem, ratio, gib, peers=("quack", "compile"))


def _tiled_as(card):
    problem, about = partial(cards.cross_entropy, card=card), "another card's tile sizes"
    yield Case(f"tiling/{card}-wide", about, WIDE, problem, 1.12)
    yield Case(f"tiling/{card}-narrow", about, NARROW, problem, 1.20)


CASES = [
    # Liger's default and Cut Cross-Entropy are slow, but they hold the least memory.
    _headline("wide", "Llama 3 8B's head", WIDE, 1.05, 1.6).beside(
        "compile", "liger-sm90", "eager", "liger", "cce"
    ),
    _headline("narrow", "Qwen3 0.6B's head", NARROW, 1.05, 1.6).beside("quack", "compile", "eager"),
    _headline("big-vocabulary", "Gemma 2 2B's head", BIG_VOCABULARY, 1.03, 2.3).beside(
        "compile", "quack", "eager"
    ),
    _cross_entropy("half-masked", "half the labels are -100", WIDE, 0.56, masked=True).beside(
        "cce", "compile"
    ),
    # It sums more chunks in bf16 than the default does, and must stay more exact than eager.
    _cross_entropy(
        "budget-512MiB",
        '`memory_budget="512MiB"`',
        WIDE,
        1.15,
        1.5,
        {"dW": "eager"},
        memory_budget="512MiB",
    ).beside("eager"),
    # QuACK is as fast as `compile` here, but it first compiles and times dozens of kernels.
    _cross_entropy("fp16", "with a loss scale", replace(WIDE, dtype=torch.float16), 1.20).beside(
        "compile", "liger-chunk8"
    ),
    _trainer("sft", "TRL's SFT", trainers.sft),
    _trainer(
        "sft-checkpointing",
        "TRL's SFT with gradient checkpointing",
        trainers.sft,
        gradient_checkpointing=True,
    ),
    _trainer("dpo", "TRL's DPO", trainers.dpo),
    _trainer("grpo", "TRL's GRPO", trainers.grpo),
    _trainer("gkd", "TRL's GKD", trainers.gkd),
    _model("qwen3-0.6b", 4, 2_048, 0.91, 17.2).beside("liger", "no-head"),
    _model("2x2048", 2, 2_048, 1.00, 9.3),
    _model("1x1024", 1, 1_024, 1.00, 2.6).beside("no-head"),
    _lazy("policy", "logprobs at a temperature and an entropy bonus", 0.66, 18.0),
    _lazy("evaluation", "loss and accuracy, without gradients"),
    *_plain(plain_code.logprobs, "logprobs", (1.06, 3.3), (1.48,), peers=["eager"]),
    *_plain(plain_code.last_quarter, "logprobs of a slice", (0.30, 1.7), (0.35,), peers=["eager"]),
    *_plain(
        plain_code.masked_afterwards, "logprobs, then a mask", (0.60,), (0.62,), peers=["eager"]
    ),
    *_plain(plain_code.logged, "cross-entropy, accuracy and entropy", (1.08,), (1.15,)),
    *_plain(plain_code.z_loss, "cross-entropy plus z-loss", (1.10, 3.3), (1.50,)),
    *_plain(plain_code.hard_and_soft, "cross-entropy plus `F.kl_div`", (1.45, 4.0)),
    *_plain(plain_code.jsd, "JSD as TRL's GKD writes it", (2.3, 4.2), (4.3, 4.2), 8_192),
    *_plain(plain_code.skewed_kl, "a skewed KL", (2.0, 4.2), (3.0, 4.2), 8_192),
    *_plain(plain_code.sorted_l1, "L1 between sorted probabilities", None, (35, 4.5), 8_192),
    *_skipping("wide", WIDE, 0.60, 0.58),
    *_skipping("narrow", NARROW, 0.62, 0.60),
    _everyday(512, 1_024, 151_936),
    _everyday(2_048, 576, 49_152),
    _host_time("", "`cross_entropy`", 1.2, problems.cross_entropy).beside("eager", "ours-graphed"),
    _host_time("-z-loss", "with a bias and z-loss", 1.6, problems.z_loss),
    _host_time("-logprobs", "`logprobs`", 1.5, problems.logprobs, grad=True),
    _host_time("-kl", "`kl_divergence` of two heads", 1.8, problems.divergence, kind="kl"),
    _host_time(
        "-compiled",
        "`cross_entropy` inside `torch.compile`",
        1.8,
        partial(problems.inside_compile, problem=problems.cross_entropy),
    ),
    _host_time(
        "-plain-cross-entropy",
        "`F.cross_entropy` on a lazy `Head`",
        1.8,
        plain_code.problem,
        code=plain_code.cross_entropy,
    ),
    _host_time(
        "-plain-logprobs",
        "`log_softmax` and `gather` on a lazy `Head`",
        2.6,
        plain_code.problem,
        code=plain_code.logprobs,
    ),
    _logprobs("no-grad-wide", WIDE, 1.07, 0.1, False).beside("liger-scaled", "compile", "eager"),
    _logprobs("grad-wide", WIDE, 1.05, 3.3, True).beside("compile", "eager"),
    _logprobs("grad-narrow", NARROW, 1.55, 1.6, True).beside("compile", "trl"),
    Case("policy/narrow", "PPO with a KL term", NARROW, problems.policy, 1.15, 1.6).beside(
        "compile", "trl"
    ),
    Case(
        "support/64-wide",
        "logprobs over 64 classes for each token",
        WIDE,
        partial(problems.support, kept=64),
        0.12,
        1.3,
    ).beside("eager", "compile"),
    Case(
        "sample/64", "`sample`, for 64 tokens", replace(WIDE, tokens=64), problems.sample, "compile"
    ).beside("compile", "eager"),
    _divergence("kl-wide", "KL", WIDE, 1.12, 2.6).beside("fla", "compile"),
    _divergence("kl-narrow", "KL", NARROW, 1.35, 2.0).beside("fla", "compile"),
    _divergence("jsd-narrow", "JSD", NARROW, 1.65, 2.0).beside("compile", "trl"),
    _accumulation("wide", "bf16", WIDE, 1.06, 0.7).beside("liger-sm90", "compile", "ours-default"),
    _dense("autograd-128k", "loss and gradient", LOGITS_128K, problems.dense, 1.35),
    _dense("autograd-32k", "loss and gradient", LOGITS_32K, problems.dense, 1.35).beside(
        "quack", "compile", "ours-graphed"
    ),
    _dense("autograd-odd", "an odd number of classes", LOGITS_ODD, problems.dense).beside("quack"),
    _dense("forward-32k", "loss alone", LOGITS_32K, partial(problems.dense, grad=False), 0.52, 0),
    _dense(
        "one-kernel-32k",
        "loss and gradient, outside autograd",
        LOGITS_32K,
        problems.dense_one_kernel,
        1.05,
    ).beside("quack"),
    _sampled("wide", "`grad_samples=512`", WIDE, 0.60, 1.4),
    _sampled("flat", "512, on an untrained model's softmax", WIDE, flat=True),
    _int8_logprobs("wide", WIDE, 0.66).beside("fp8", "compile"),
    _int8("ce-wide", "cross-entropy", 0.92, 2.8),
    Case(
        "trainer/nanogpt",
        "a compiled GPT-2, as in nanoGPT",
        Shape(8_192, 768, 50_304),
        small_gpt.problem,
        1.00,
        "floor",
    ),
    Case("cpu", "SmolLM2 135M's head", CPU, problems.cross_entropy, 1.10, 0.195).beside(
        "torch-chunk256", "compile", "eager"
    ),
    *_extras(
        replace(_headline("long", "32,768 tokens", LONG, 1.05, 3.4), without=("eager",)),
        _cross_entropy("gpt2", "GPT-2's head, with an odd number of classes", GPT2, "compile"),
        _cross_entropy("softcap", "Gemma 2 2B's, softcapped", BIG_VOCABULARY, 1.08, softcap=30.0),
        _cross_entropy("smoothing", "label smoothing", WIDE, 1.20, label_smoothing=0.1),
        _cross_entropy("frozen", "a frozen head, so two matmuls", WIDE, 1.05, frozen=True),
        Case(
            "ce/extras",
            "a bias, z-loss and token weights; reports entropy and argmax",
            WIDE,
            problems.cross_entropy_with_extras,
            1.08,
        ),
        *(case for card in cards.CARDS for case in _tiled_as(card)),
        _lazy("smoothing", "the label smoothing of `Trainer`"),
        _everyday(8_192, 576, 49_152, masked=True),
        Case(
            "everyday/varying",
            "another token count at each call; the floor is tokenloss at their mean",
            Shape(2_048, 576, 49_152),
            problems.varying_tokens,
            1.00,
        ),
        _logprobs("no-grad-narrow", NARROW, 1.10, 0.1, False),
        Case(
            "policy/entropy",
            "PPO with a KL term and an entropy bonus",
            WIDE,
            partial(problems.policy, entropy_coef=0.01),
            1.20,
        ),
        _divergence("total-variation-wide", "total variation", WIDE, 1.25, 2.6),
        Case(
            "distill/hard-and-soft-wide",
            "`distillation_loss` at temperature 2",
            WIDE,
            problems.hard_and_soft,
            1.14,
            2.6,
        ),
        Case("distill/top-k", "KL from 64 cached classes", WIDE, problems.top_k_divergence, 1.15),
        _accumulation("autocast-wide", "an fp32 weight", WIDE, 1.25, 1.7, autocast=True),
        _dense(
            "overwrite-128k", "`overwrite=True`", LOGITS_128K, problems.dense_overwritten, None, 0
        ).beside(),
        _dense(
            "soft", "fp32 soft targets", replace(LOGITS_32K, tokens=8_192), problems.dense_soft
        ).beside("compile"),
        _sampled("narrow", "`grad_samples=512`", NARROW, 0.80, 0.7),
        _sampled("wide-128", "`grad_samples=128`", WIDE, samples=128),
        _int8_logprobs("narrow", NARROW, 0.78),
        _int8("sampled-wide", "cross-entropy with `grad_samples=512`", 0.45, 1.9, samples=512),
    ),
]
BY_NAME = {case.name: case for case in CASES}
