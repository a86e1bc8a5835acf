"""Bad input gets an error that names the argument."""

import math
from functools import partial

import pytest
import torch

import tokenloss
from reference import make
from tokenloss import compat

HIDDEN, WEIGHT, LOGITS = torch.zeros(2, 3, 8), torch.zeros(11, 8), torch.zeros(2, 3, 11)
TARGET = torch.zeros(2, 3, dtype=torch.long)
GOOD = {
    tokenloss.linear: {"hidden": HIDDEN, "weight": WEIGHT},
    tokenloss.dense: {"logits": LOGITS},
    tokenloss.cross_entropy: {"logits": LOGITS, "target": TARGET},
    tokenloss.logprobs: {"logits": LOGITS, "target": TARGET},
    tokenloss.token_stats: {"logits": LOGITS, "target": TARGET},
}
SOURCES = [tokenloss.linear, tokenloss.dense]
LOSSES = [tokenloss.cross_entropy, tokenloss.logprobs, tokenloss.token_stats]

# The functions, the argument, its bad value, and the error.
BAD = [
    (SOURCES, "scale", math.nan, ValueError),
    (SOURCES, "scale", torch.ones((), requires_grad=True), TypeError),
    (SOURCES, "softcap", 0.0, ValueError),
    (SOURCES, "softcap", -30.0, ValueError),
    (SOURCES, "softcap", math.nan, ValueError),
    (SOURCES, "vocab_size", 0, ValueError),
    (SOURCES, "vocab_size", 12, ValueError),
    (SOURCES, "vocab_size", 7.5, TypeError),
    (SOURCES, "backend", "cuda", ValueError),
    ([tokenloss.linear], "hidden", HIDDEN[..., :7], ValueError),
    ([tokenloss.linear], "hidden", HIDDEN.long(), TypeError),
    ([tokenloss.linear], "hidden", HIDDEN.tolist(), TypeError),
    ([tokenloss.linear], "weight", WEIGHT.flatten(), ValueError),
    ([tokenloss.linear], "weight", torch.zeros(0), ValueError),
    ([tokenloss.linear], "weight", WEIGHT[:0], ValueError),
    ([tokenloss.linear], "weight", WEIGHT.T, ValueError),
    ([tokenloss.linear], "weight", WEIGHT.to("meta"), ValueError),
    ([tokenloss.linear], "weight", WEIGHT.bfloat16(), TypeError),
    ([tokenloss.linear], "weight", torch.nn.Linear(8, 11), TypeError),
    ([tokenloss.linear], "bias", torch.zeros(10), ValueError),
    ([tokenloss.linear], "bias", torch.zeros(11).long(), TypeError),
    ([tokenloss.linear], "low_rank", (torch.zeros(2, 3, 4), torch.zeros(11, 5)), ValueError),
    ([tokenloss.linear], "low_rank", (torch.zeros(3, 2, 4), torch.zeros(11, 4)), ValueError),
    ([tokenloss.linear], "low_rank", (torch.zeros(2, 3, 4), torch.zeros(10, 4)), ValueError),
    ([tokenloss.linear], "low_rank", torch.zeros(11, 4), TypeError),
    ([tokenloss.linear], "memory_budget", "plenty", ValueError),
    ([tokenloss.linear], "memory_budget", -1, ValueError),
    ([tokenloss.dense, *LOSSES], "logits", LOGITS.long(), TypeError),
    ([tokenloss.dense, *LOSSES], "logits", LOGITS.tolist(), TypeError),
    ([tokenloss.dense, *LOSSES], "logits", torch.zeros(()), ValueError),
    ([tokenloss.dense, *LOSSES], "logits", LOGITS[..., :0], ValueError),
    (LOSSES, "target", TARGET.float(), TypeError),
    (LOSSES, "target", TARGET.bool(), TypeError),
    (LOSSES, "target", TARGET.tolist(), TypeError),
    (LOSSES, "target", TARGET.T, ValueError),
    (LOSSES, "target", TARGET.flatten(), ValueError),
    (LOSSES, "target", TARGET[:1], ValueError),
    (LOSSES, "mask", torch.ones(3), ValueError),
    (LOSSES, "mask", torch.ones(3, 2), ValueError),
    (LOSSES, "mask", torch.ones(2, 3, 11), ValueError),
    (LOSSES, "temperature", 0.0, ValueError),
    (LOSSES, "temperature", -1.0, ValueError),
    (LOSSES, "temperature", math.nan, ValueError),
    (LOSSES, "temperature", 1e39, ValueError),
    (LOSSES, "temperature", 1e-46, ValueError),
    (LOSSES, "temperature", torch.zeros(2, 3), ValueError),
    (LOSSES, "temperature", torch.ones(3, 2), ValueError),
    (LOSSES, "temperature", torch.ones(2, 3, requires_grad=True), ValueError),
    ([tokenloss.cross_entropy], "target", None, TypeError),
    ([tokenloss.cross_entropy], "token_weight", torch.ones(3, 2), ValueError),
    ([tokenloss.cross_entropy], "weight", torch.ones(10), ValueError),
    ([tokenloss.cross_entropy], "reduction", "average", ValueError),
    ([tokenloss.cross_entropy], "normalizer", torch.ones(2), ValueError),
    ([tokenloss.cross_entropy], "label_smoothing", -0.1, ValueError),
    ([tokenloss.cross_entropy], "label_smoothing", 1.1, ValueError),
    ([tokenloss.cross_entropy], "return_stats", ("variance",), ValueError),
    ([tokenloss.logprobs], "target", None, TypeError),
    ([tokenloss.token_stats], "stats", ("variance",), ValueError),
    ([tokenloss.token_stats], "ids", torch.zeros(2, 3, 4), TypeError),
    ([tokenloss.token_stats], "ids", torch.zeros(3, 2, 4).long(), ValueError),
    ([tokenloss.token_stats], "ids", torch.full((2, 3, 4), 11), ValueError),
    ([tokenloss.token_stats], "ids", torch.full((2, 3, 4), -2), ValueError),
]


@pytest.mark.parametrize(
    ("function", "name", "bad", "error"),
    [
        pytest.param(function, name, bad, error, id=f"{function.__name__}-{name}")
        for functions, name, bad, error in BAD
        for function in functions
    ],
)
def test_the_error_names_the_argument(function, name, bad, error):
    with pytest.raises(error, match=name):
        function(**GOOD[function] | {name: bad})


@pytest.mark.parametrize("loss", LOSSES)
def test_classes_on_the_middle_axis(loss):
    with pytest.raises(ValueError, match=r"movedim\(1, -1\)"):
        loss(LOGITS.movedim(-1, 1), TARGET)


@pytest.mark.parametrize("weight", [WEIGHT.flatten(), torch.zeros(0)], ids=["flat", "empty"])
def test_a_sharded_weight_is_called_one(weight):
    with pytest.raises(ValueError, match="shard"):
        tokenloss.linear(HIDDEN, weight)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_normalizer_needs_the_mean(reduction):
    with pytest.raises(ValueError, match="normalizer"):
        tokenloss.cross_entropy(LOGITS, TARGET, reduction=reduction, normalizer=6)


@pytest.mark.parametrize("normalizer", [1e39, 10**39, 1e-46])
def test_a_normalizer_must_fit_the_dtype_of_the_loss(normalizer):
    with pytest.raises(ValueError, match=r"normalizer is 1e.*float32.*3\.4e\+38"):
        tokenloss.cross_entropy(LOGITS, TARGET, normalizer=normalizer)
    loss = tokenloss.cross_entropy(LOGITS.double(), TARGET, normalizer=normalizer)
    assert loss.item() == pytest.approx(6 * math.log(11) / normalizer, abs=0, rel=1e-12)


FLAGS = [
    (tokenloss.cross_entropy, (LOGITS, TARGET), "shift"),
    (partial(tokenloss.cross_entropy, support=TARGET[..., None]), (LOGITS, TARGET), "shift"),
    (tokenloss.linear_cross_entropy, (HIDDEN, WEIGHT, TARGET), "shift"),
    (tokenloss.CrossEntropyLoss, (), "shift"),
    (tokenloss.CrossEntropyLoss(), (LOGITS, TARGET), "shift"),
    (tokenloss.distillation_loss, (LOGITS, LOGITS, TARGET), "shift"),
    (tokenloss.kl_divergence, (LOGITS, LOGITS), "reverse"),
    (tokenloss.policy_loss, (LOGITS, TARGET, torch.ones(2)), "unbiased_kl"),
    (tokenloss.group_advantages, (torch.ones(2, 3),), "normalize"),
    (tokenloss.Reinforce, (), "use_baseline"),
    (tokenloss.Reinforce, (), "unbiased"),
    (tokenloss.Reinforce().backward, (torch.ones(()),), "retain_graph"),
    (tokenloss.Reinforce().backward, (torch.ones(()),), "create_graph"),
    (compat.chunked_cross_entropy, (LOGITS, TARGET), "compile"),
    (compat.triton_cross_entropy_forward_backward, (LOGITS, TARGET, 1.0), "apply_loss_mask"),
]


@pytest.mark.parametrize(("function", "arguments", "name"), FLAGS, ids=[x[2] for x in FLAGS])
@pytest.mark.parametrize("bad", ["false", 0])
def test_a_flag_must_be_a_bool(function, arguments, name, bad):
    with pytest.raises(TypeError, match=f"{name} must be True or False, but is {bad!r}"):
        function(*arguments, **{name: bad})


def test_shift_needs_a_token_axis():
    with pytest.raises(ValueError, match="shift"):
        tokenloss.cross_entropy(LOGITS[0, 0], TARGET[0, 0], shift=True)


@pytest.mark.parametrize("bad", [-1, 301, 319, 2**32 + 5])
@pytest.mark.parametrize(
    ("source", "dtype"),
    [("linear", torch.float32), ("linear", torch.bfloat16), ("dense", torch.float32)],
    ids=str,
)
def test_a_target_outside_the_vocabulary(place, source, dtype, bad):
    problem = make(place, source, dtype, tokens=(2, 3), classes=320, vocab_size=301)
    target = problem.target.clone()
    target[1, 2] = bad
    if target.is_cuda:
        assert tokenloss.cross_entropy(problem.lazy(), target).isnan()
        assert tokenloss.logprobs(problem.lazy(), target).isnan().equal(target == bad)
    else:
        for loss in LOSSES:
            with pytest.raises(ValueError, match=rf"target.*{bad}"):
                loss(problem.lazy(), target)
    assert tokenloss.cross_entropy(problem.lazy(), target, mask=target != bad).isfinite()


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
@pytest.mark.parametrize("wrap", [tokenloss.dense, lambda logits: logits], ids=["dense", "plain"])
def test_torch_func_is_refused_by_name(transform, wrap):
    def loss(logits):
        return tokenloss.cross_entropy(wrap(logits), torch.zeros(logits.shape[:-1]).long())

    with pytest.raises(NotImplementedError, match=r"logits comes from a torch\.func"):
        transform(loss)(torch.zeros(2, 5))
