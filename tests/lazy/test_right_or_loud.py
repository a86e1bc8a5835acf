"""Other operations give what real logits would, with one warning, or say what to write."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tokenloss
from lazy import idioms
from lazy.idioms import ce, logprobs, staying_lazy
from reference import HERE, make, run


def compare(function, **options):
    """Asserts that lazy and real logits agree in float64, and returns the warnings."""
    problem = make(HERE, dtype=torch.float64, bias=True, **options)

    def results(prepare, **how):
        problem.tensors = problem.replace(**problem.tensors).tensors
        logits = prepare(problem)
        value = function(logits, problem.target)
        (value * torch.linspace(-1, 2, value.numel()).to(value).view(value.shape)).sum().backward()
        return value, {name: x.grad for name, x in problem.tensors.items()}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = results(lambda x: x.lazy())
    torch.testing.assert_close(found, results(lambda x: x.full().clone()), rtol=1e-9, atol=1e-9)
    return [str(x.message) for x in caught if str(x.message).startswith("tokenloss")]


def changed_under_an_earlier_view(z, y):
    earlier = z[:, 1:]
    z.div_(2)
    return logprobs(earlier, y[:, 1:])


def changed_through_a_later_view(z, y):
    copy_before = z[:, :-1].contiguous()
    z[:, 1:].mul_(3)
    return logprobs(z, y)[:, 1:] + logprobs(copy_before, y[:, 1:])


def assigned(z, y):
    before, row = z * 2, z[0]
    z[..., :5] = -9
    return logprobs(z, y) + logprobs(before, y) + logprobs(row, y[0])


def changed_without_gradients(z, y):
    with torch.no_grad():
        z.div_(2)
    return logprobs(z, y)


def changed_through_detach(z, y):
    z.detach().mul_(2)
    return logprobs(z, y)


def factor_changed_afterwards(z, y):
    earlier, factor = z[:], idioms.per_token(z)
    z.mul_(factor.clone() if type(z) is torch.Tensor else factor)
    factor.zero_()
    return logprobs(earlier, y)


def both_sides_learn(z, y):
    return F.kl_div(z.log_softmax(-1), (z / 2).softmax(-1), reduction="sum")


def flattened(z, y):
    return z.view(3, -1).logsumexp(-1)


FUSED = {
    "softmax over tokens": lambda z, y: z.softmax(1).gather(-1, y[..., None]),
    "sin": lambda z, y: z.sin().sum(-1),
    "cat": lambda z, y: torch.cat([z, z * 2]).logsumexp(-1),
    "logsumexp over tokens": lambda z, y: z.logsumexp(1),
    "detached weights": lambda z, y: (z.softmax(-1).detach() * z).sum(-1),
    "other tokens": lambda z, y: torch.mul(z[:, 1:].softmax(-1), z[:, :-1].log_softmax(-1)).sum(-1),
    "another temperature": lambda z, y: (z / 2).softmax(-1).multiply(z).sum(-1),
    "abs": lambda z, y: (z.softmax(-1) * z.log_softmax(-1))[1:].abs().mean(),
    "negated": lambda z, y: logprobs(-z, y),
    "some logprobs": lambda z, y: z.log_softmax(-1)[..., :9].sum(-1),
    "mT": lambda z, y: z.mT.sum(-1),
    "both sides learn": both_sides_learn,
    "assigned": assigned,
    "changed without gradients": changed_without_gradients,
    "changed under an earlier view": changed_under_an_earlier_view,
    "changed through a later view": changed_through_a_later_view,
    "changed through detach": changed_through_detach,
    "factor changed afterwards": factor_changed_afterwards,
}
UNFUSED = {
    "cumsum": lambda z, y: z.cumsum(1).sum(-1),
    "logsumexp": flattened,
    "tril_": lambda z, y: logprobs(z.tril_(), y),
    "an index": lambda z, y: z[z > 3],
    "dropout": lambda z, y: F.dropout(z, 1.0).sum(-1),
    "matmul": lambda z, y: z @ z.mT,
    "a tokenloss function": lambda z, y: tokenloss.token_stats(z.sin(), y).logprob,
}


@pytest.mark.parametrize("name", FUSED)
def test_code_with_no_kernel_is_fused(name):
    assert not compare(FUSED[name])


@pytest.mark.parametrize("operation", UNFUSED)
def test_other_operations_warn_once_and_name_themselves(operation):
    (warning,) = compare(UNFUSED[operation])
    assert f"uses {operation}" in warning
    assert "materialize()" in warning


def test_a_mask_after_a_softcap_is_no_temperature():
    assert not compare(lambda z, y: logprobs(z * idioms.some(y)[..., None], y), softcap=5.0)


def test_fused_and_real_readers_add_up():
    assert len(compare(lambda z, y: logprobs(z, y).sum() + z.tril().mean() + ce(z, y))) == 1


def test_the_warning_points_at_the_callers_line():
    with pytest.warns(UserWarning, match="tril") as caught:
        torch.tril(make(HERE).lazy())
    assert caught[0].filename == __file__


def test_a_strict_head_raises_and_another_warns_once():
    hidden = torch.ones(2, 4)
    with pytest.raises(RuntimeError, match=r"uses tril on the logits.*strict=False"):
        tokenloss.Head(4, 9, lazy=True, strict=True)(hidden).tril()
    head = tokenloss.Head.from_linear(torch.nn.Linear(4, 9), lazy=True)
    with pytest.warns(UserWarning, match="tril"):
        head(hidden).tril()
    with staying_lazy():
        head(hidden).tril()
        torch.testing.assert_close(
            head(hidden).materialize(), F.linear(hidden, head.weight, head.bias)
        )


@pytest.mark.filterwarnings("ignore:tokenloss")
def test_a_saved_or_copied_tensor_is_real():
    problem, file = make(HERE), io.BytesIO()
    torch.save(problem.lazy().detach(), file)
    file.seek(0)
    for result in torch.load(file), copy.deepcopy(problem.lazy().detach()):
        assert type(result) is torch.Tensor
        torch.testing.assert_close(result, problem.full())


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build for GPUs")
def test_a_tensor_whose_data_are_lazy_logits_cannot_be_read():
    logits = make(HERE).lazy()
    real = torch.zeros(logits.shape, dtype=logits.dtype, device=logits.device)
    real.data = logits
    with pytest.raises(RuntimeError, match=r"materialize\(\)"):
        real.sum()


def test_a_kernel_gets_no_address():
    with pytest.raises(RuntimeError, match=r"data_ptr needs real memory.*materialize\(\)"):
        make(HERE).lazy().data_ptr()


@pytest.mark.filterwarnings("ignore:tokenloss")
def test_existing_logits_are_never_changed():
    logits = torch.ones(2, 5)
    tokenloss.dense(logits).mul_(2).tril_()
    assert (logits == 1).all()


# Custom autograd Functions


def function_of(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return forward(ctx, z)

        @staticmethod
        def backward(ctx, gradient):
            return backward(ctx, gradient)

    return Custom.apply


@pytest.mark.parametrize(
    "same", [lambda z: z, lambda z: z.clone(), lambda z: z.detach(), lambda z: z.view_as(z)]
)
def test_an_identity_function_stays_fused_and_runs(same):
    ran = []
    identity = function_of(lambda _, z: same(z), lambda _, x: ran.append(True) or x)
    assert not compare(lambda z, y: idioms.row_by_row(identity(z / 2), y))
    assert len(compare(lambda z, y: identity(z / 2).tril())) == 1
    assert len(ran) == 4


def test_a_function_that_changes_the_logits():
    doubled = function_of(lambda _, z: z * 2, lambda _, gradient: gradient * 5)
    assert len(compare(lambda z, y: logprobs(doubled(z), y) + logprobs(z, y))) == 1


def test_a_function_that_works_in_place():
    def forward(ctx, z):
        ctx.save_for_backward()
        ctx.mark_dirty(z)
        z.view(-1, 301).mul_(2)
        return z

    doubled = function_of(forward, lambda _, gradient: gradient * 5)
    assert len(compare(lambda z, y: logprobs(doubled(z), y))) == 1


def test_a_function_that_computes_a_whole_gradient():
    logsumexp = function_of(
        lambda _, z: z.logsumexp(-1, keepdim=True),
        lambda ctx, gradient: ctx.saved_tensors[0].softmax(-1) * gradient,
    )
    assert len(compare(lambda z, y: logsumexp(z[:, 1:] / 2) + logprobs(z, y)[:, 1:])) == 1


def hooked(z, y):
    z.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return logprobs(z, y) + z.sin().mean(-1, keepdim=True)


def reversed_gradient(z, y):
    return logprobs(function_of(lambda _, z: z, lambda _, gradient: -gradient)(z / 2), y)


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}], ids=str)
@pytest.mark.parametrize("function", [hooked, reversed_gradient])
def test_a_function_or_hook_may_read_and_replace_the_gradient(function, options):
    (warning,) = compare(function, **options)
    assert "the gradient" in warning


LOSSES = {
    "F.cross_entropy": ce,
    "cross_entropy": tokenloss.cross_entropy,
    "logprobs": lambda z, y: tokenloss.logprobs(z[:, 1:] / 2, y[:, 1:]).square().sum(),
    "kl_divergence": lambda z, y: tokenloss.kl_divergence(z, idioms.teacher_of(z)),
    "plain code": lambda z, y: (logprobs(z / 2, y)[..., 0] * idioms.entropy(z)).sum(),
    "real logits": lambda z, y: ce(z, y) + z.tril().sum(),
}


@pytest.mark.filterwarnings("ignore:tokenloss")
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("way", ["grad", "retained before", "retained after"])
def test_the_gradient_of_the_logits_includes_every_reader(name, way):
    problem = make(HERE, dtype=torch.float64, scale=1.5)

    def gradient(z):
        if way == "retained before":
            z.retain_grad()
        loss = LOSSES[name](z, problem.target) + 1e-3 * z.square().mean()
        if way == "grad":
            return torch.autograd.grad(loss, z)[0]
        if way == "retained after":
            z.retain_grad()
        loss.backward()
        return z.grad

    torch.testing.assert_close(gradient(problem.lazy()), gradient(problem.full()))


def test_a_gradient_that_cannot_be_had_is_refused():
    log_p = make(HERE).lazy().log_softmax(-1)
    with pytest.raises(RuntimeError, match=r"never computed.*materialize\(\)"):
        torch.autograd.grad(log_p.sum(), log_p)


@pytest.mark.filterwarnings("ignore:tokenloss", "ignore:`torch.jit.script`")
@pytest.mark.parametrize("through", ["TorchScript", "a Function"])
def test_code_outside_python_sees_a_change_in_place(through):
    def total(z):
        return (z * z).sum(-1)

    square = function_of(
        lambda _, z: total(z), lambda ctx, x: 2 * ctx.saved_tensors[0] * x[..., None]
    )
    function = torch.jit.script(total) if through == "TorchScript" else square
    compare(lambda z, y: function(z.div_(2)))
    logits = make(HERE).lazy()
    earlier = logits[1:]
    logits.div_(2)
    with pytest.raises(RuntimeError, match=r"changed in place|TorchScript interpreter"):
        function(earlier)


@pytest.mark.filterwarnings("ignore:tokenloss")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_return_lazy_logits(reentrant):
    problem = make(HERE, dtype=torch.float64)
    leaves = list(problem.tensors.values())
    expected = torch.autograd.grad(ce(F.linear(*leaves), problem.target), leaves)
    logits = checkpoint(
        lambda x: tokenloss.linear(x, leaves[1]), leaves[0], use_reentrant=reentrant
    )
    ce(logits, problem.target).backward()
    torch.testing.assert_close(tuple(x.grad for x in leaves), expected)


def unchanged_without_gradients(z):
    with torch.no_grad():
        return z.contiguous().to(z.dtype)


def divided_many_times(z):
    for _ in range(1100):
        z.mul_(1.0001)
    return z


def bent_many_times(z):
    for _ in range(1100):
        z = z + 0.001
    return z


def data_assigned(z):
    z.data = z.data * 2
    return z


@pytest.mark.filterwarnings("ignore:Using a non-tuple")
@pytest.mark.parametrize(
    "change",
    [
        torch.as_tensor,
        unchanged_without_gradients,
        divided_many_times,
        bent_many_times,
        data_assigned,
        lambda z: z + z.data,
        lambda z: z.transpose_(0, 1).view_as(z) * z.shape[0],
        lambda z: z[[[0, 1], [1, 2]]],
        lambda z: torch.take_along_dim(z, torch.full((3, 11, 1), -1, device=z.device), -1),
    ],
)
def test_corners_of_the_tensor_interface(change):
    compare(lambda z, y: change(z).logsumexp(-1))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("loss", [ce, logprobs, lambda z, y: idioms.chunk_by_chunk(z / 2, y)])
def test_activation_checkpointing(loss, reentrant):
    def checkpointed(z, y):
        return checkpoint(loss, z, y, use_reentrant=reentrant).sum() + idioms.entropy(z)

    assert not compare(checkpointed)


@pytest.mark.parametrize("reentrant", [False, True])
def test_real_logits_under_activation_checkpointing(reentrant):
    def checkpointed(z, y):
        return checkpoint(lambda z: z.tril().sum(-1), z, use_reentrant=reentrant)

    assert len(compare(checkpointed, softcap=5.0)) == 1


def test_anomaly_detection():
    with torch.autograd.set_detect_anomaly(True):
        assert not compare(idioms.row_by_row)


@pytest.mark.parametrize("function", [torch.sin, torch.tril])
def test_second_derivatives_of_code_with_no_kernel(function):
    def penalty(z, y, hidden):
        return torch.autograd.grad(function(z).square().sum(), hidden, create_graph=True)[0]

    problem = make(HERE, dtype=torch.float64)
    leaves = list(problem.tensors.values())
    with pytest.warns(UserWarning, match="tokenloss"):
        found = penalty(problem.lazy(), None, leaves[0])
    pair = (
        torch.autograd.grad(x.square().sum(), leaves)
        for x in (found, penalty(problem.full(), None, leaves[0]))
    )
    torch.testing.assert_close(*pair)


def test_second_derivatives_are_refused():
    problem = make(HERE)
    loss = logprobs(problem.lazy(), problem.target).sum()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss, problem.tensors["hidden"], create_graph=True)


def log_ratio_then(function):
    def run(z, y):
        log_p, log_q = z.log_softmax(-1), idioms.teacher_of(z).log_softmax(-1)
        return function(log_p, log_q, log_p - log_q).sum(-1)

    return run


@pytest.mark.parametrize(
    "function",
    [
        lambda log_p, log_q, ratio: ratio,
        lambda log_p, log_q, ratio: log_p.exp() * ratio.detach(),
        lambda log_p, log_q, ratio: log_p.exp().detach() * ratio,
        lambda log_p, log_q, ratio: log_p.exp()[:2] * ratio[1:],
        lambda log_p, log_q, ratio: log_p.exp() * (log_p - 2 * log_q),
        lambda log_p, log_q, ratio: log_p.exp()[:2] * (log_p[:2] - log_p[1:]),
    ],
    ids=["alone", "detached", "detached weights", "other tokens", "scaled", "two students"],
)
def test_a_log_ratio_that_makes_no_kl(function):
    assert not compare(log_ratio_then(function))


# Fused results beside the real logits


@pytest.mark.filterwarnings("ignore:tokenloss")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [1, 5])
def test_top_k_filtering_keeps_the_likeliest_classes(dtype, count):
    problem = make(HERE, dtype=dtype, kind="negative", tokens=(64, 2), width=256)
    with torch.no_grad():
        z = problem.lazy()[:, -1] / 0.7
        values, ids = z.topk(count)
        z[z < values[:, -1:]] = -torch.inf
        assert torch.equal(z.gather(-1, ids), values)
        if dtype == torch.float32:  # bf16 has ties
            assert z.isfinite().sum(-1).tolist() == [count] * 64


@pytest.mark.filterwarnings("ignore:tokenloss")
def test_gathered_logits_equal_the_real_ones_in_every_view():
    problem = make(HERE, kind="negative", tokens=(16, 4), width=256)
    z, index = problem.lazy(), problem.target[:, 1:, None]
    picked = z[:, 1:].gather(-1, index)
    expected = picked.detach().clone()
    picked.detach().zero_()
    z *= 2
    assert torch.equal(z.tril(301)[:, 1:].abs().gather(-1, index), 2 * expected.abs())


@pytest.mark.filterwarnings("ignore:tokenloss")
def test_categorical_accepts_lazy_probabilities():
    problem = make(HERE, tokens=(32,), classes=50_000)
    found = torch.distributions.Categorical(probs=problem.lazy().softmax(-1))
    expected = torch.distributions.Categorical(probs=problem.full().softmax(-1))
    torch.testing.assert_close(found.entropy(), expected.entropy())


def test_a_softmax_is_refused_where_logits_belong():
    z = make(HERE).lazy()
    with pytest.raises(ValueError, match="teacher is the result of a softmax"):
        tokenloss.kl_divergence(z, z.detach().softmax(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("change", [lambda z: z, lambda z: z.log_softmax(-1), torch.sin])
def test_a_target_never_outranks_itself(dtype, change):
    problem = make(HERE, dtype=dtype, kind="negative", tokens=(16, 4), width=256)
    with staying_lazy():
        z = change(problem.lazy().float())
        own = z.gather(-1, problem.target[..., None])
        assert (z == own).any(-1).all()
        assert torch.equal(
            (z / 0.7 >= own / 0.7).sum(-1) > (z / 0.7 > own / 0.7).sum(-1),
            own[..., 0] == own[..., 0],
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("change", [lambda z: z, lambda z: z.float().log_softmax(-1)])
def test_an_entry_has_the_same_value_however_it_is_read(dtype, change):
    z = change(make(HERE, dtype=dtype, tokens=(64, 4), width=256).lazy())
    with staying_lazy():
        for values, ids in z.max(-1, True), z.topk(3), z.min(-1, True), z.kthvalue(9, -1, True):
            assert torch.equal(z.gather(-1, ids), values)
        best = z.max(-1, True).values
        assert torch.equal(z.amax(-1, True), best)
        assert torch.equal(z.amin(-1), z.min(-1).values)
        assert not (z.float() > best).any()
        assert (best - z).sqrt().sum(-1).isfinite().all()


def test_a_logsumexp_that_is_subtracted_stays_in_the_graph():
    def without_its_gradient(z, y):
        normalizer = z.logsumexp(-1, keepdim=True)
        normalizer.register_hook(torch.zeros_like)
        return (z - normalizer).gather(-1, y[..., None])

    assert not compare(without_its_gradient)


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("length", [1, 2, 40])
def test_sampling_from_the_last_token_needs_no_materialize(batch, length):
    head = tokenloss.Head(8, 50, lazy=True, strict=True, device=HERE.device)
    hidden = torch.randn(batch, length, 8, device=HERE.device)

    def draw(logits):
        torch.manual_seed(0)
        last = logits[:, -1] / 0.7
        last[last < last.topk(5).values[:, -1:]] = -torch.inf
        return torch.multinomial(last.softmax(-1), 1), torch.distributions.Categorical(
            logits=last
        ).sample()

    with torch.no_grad():
        torch.testing.assert_close(draw(head(hidden)), draw(F.linear(hidden, head.weight)))
        with pytest.raises(RuntimeError, match="tril"):
            head(hidden).tril()


def test_options_that_need_a_pass_for_each_reader():
    problem = make(HERE, grad_samples=300)
    with staying_lazy():
        found = run(logprobs, problem, problem.target)
    expected = run(logprobs, problem, problem.target, materialize=True)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="grad_samples=300 cannot serve"):
        idioms.entropy(problem.lazy())


@pytest.mark.parametrize(
    "view",
    [
        lambda z: z[0].diagonal(),
        lambda z: torch.linalg.diagonal(z[0]),
        lambda z: z[0].hsplit([100])[0],
        lambda z: z[0].vsplit([2])[1],
        lambda z: z[:1].dsplit([7])[1],
        lambda z: z[0].unfold(-1, 5, 7),
        lambda z: z[0].unfold(0, 2, 3),
        lambda z: z[0].H,
        lambda z: z[0].mH,
        lambda z: z[0].adjoint(),
        lambda z: z[0].real,
        lambda z: z[0, 1:].as_strided((3, 4), (700, 2), 5),
    ],
)
def test_every_view_of_a_slice_shares_its_memory(view):
    def function(z, y):
        seen = view(z)
        z.mul_(2)
        before = seen.sum()
        seen.mul_(3)
        return z.logsumexp(-1) + before

    compare(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda z, y: z.flip(2, 0).cumsum(-1)[..., 3],
        lambda z, y: z.flip(-1, 1).cumsum(-1)[..., 3],
        lambda z, y: z.new_tensor(z.softmax(-1)).square().sum(-1) + ce(z, y),
        lambda z, y: z.new_full((3,), z[0, 0, 1].detach()) + ce(z, y),
        lambda z, y: z[z.detach() > 0].sum(),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_arguments_in_other_forms(function):
    compare(function)


@pytest.mark.parametrize("use", ["gather", "cross_entropy"])
def test_a_ban_of_the_lowest_number_stays_finite_after_a_temperature(use):
    def function(z, y):
        ban = z.new_zeros(z.shape[-1]).index_fill(0, y[0, :1], torch.finfo(z.dtype).min)
        z, is_allowed = z / 2 + ban, y != y[0, 0]
        if use == "gather":
            return z.gather(-1, y[..., None]).clamp(min=-1e308) / 1e308 + logprobs(z, y).sum() * 0
        return tokenloss.cross_entropy(z, y, reduction="none") * is_allowed

    compare(function)


def test_a_list_of_entries_is_refused_with_the_fix():
    z = make(HERE).lazy()
    with pytest.raises(TypeError, match=r"torch\.stack"):
        torch.tensor([z[0, 0, 5], z[0, 1, 7]])
