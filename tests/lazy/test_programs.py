"""Per-token code that no kernel knows: right, fused, within a budget, and compiled once."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import tokenloss
from lazy import idioms
from lazy.idioms import staying_lazy
from reference import HERE, check, make, run
from tokenloss import _measure
from tokenloss.lazy import program

pytestmark = pytest.mark.filterwarnings("ignore:size_average and reduce")


def jsd(z, t, y, temperature=1.0):
    log_p, log_q = (z / temperature).log_softmax(-1), (t / temperature).log_softmax(-1)
    log_m = torch.stack([log_p + math.log(0.3), log_q + math.log(0.7)]).logsumexp(0)
    sides = (F.kl_div(log_m, x, reduction="none", log_target=True) for x in (log_p, log_q))
    return sum(sides)[idioms.some(y)].sum() / y.numel()


def sorted_distance(z, t, y):
    p, q = (x.softmax(-1).sort(descending=True).values for x in (z, t[..., :-7]))
    return F.l1_loss(p, F.pad(q, (0, 7)), reduction="sum")


def banned(z, t, y):
    z[..., 0] = -math.inf
    z[:, 1, [2, 3]] -= 5
    return idioms.ce(z, y.clamp(min=1))


def carried_over(z, t, y):
    z = z - z.logsumexp(-1, keepdim=True)
    known = ~idioms.some(y)
    z[known] = -30.0
    z[known, y[known]] = 0
    return z.gather(-1, y[..., None])


def categorical(z, t, y):
    policy, other = (torch.distributions.Categorical(logits=x) for x in (z, t))
    return policy.log_prob(y), policy.entropy(), torch.distributions.kl_divergence(policy, other)


def nucleus(z, t, y):
    ordered, order = z.sort(descending=True)
    is_cut = ordered.softmax(-1).cumsum(-1) > 0.9
    is_cut[..., 1:] = is_cut[..., :-1].clone()
    is_cut[..., 0] = False
    return z.masked_fill(is_cut.scatter(-1, order, is_cut), -math.inf).logsumexp(-1)


def smoothed_by_hand(z, t, y):
    target = torch.full_like(z, 0.1 / z.shape[-1]).scatter_(-1, y[..., None], 0.9)
    return -(target * z.log_softmax(-1)).sum(-1)


def groups(z, t, y):
    means = torch.stack([z[0, [at, at + 1]].softmax(-1).mean(0) for at in range(0, 8, 2)])
    return (means.log() * t[0, :4].softmax(-1)).sum(-1)


def codebooks(z, t, y):
    z = z[..., :300].reshape(*y.shape, 3, 100)
    return F.cross_entropy(z.reshape(-1, 100), torch.stack([y, y + 1, y + 2], -1).flatten() % 100)


def all_but_the_target(z, t, y):
    others = torch.ones_like(z).scatter_(-1, y[..., None], 0).bool()
    z, t = (x[others].view(*y.shape, -1) for x in (z, t))
    return (z.log_softmax(-1) * t.softmax(-1)).sum(-1)


def embedding_of(z):
    return torch.linspace(-1, 1, 4 * z.shape[-1], dtype=z.dtype, device=z.device).view(-1, 4)


PROGRAMS = {
    "JSD": jsd,
    "sorted distance": sorted_distance,
    "banned classes": banned,
    "carried over": carried_over,
    "Categorical": categorical,
    "nucleus": nucleus,
    "smoothed by hand": smoothed_by_hand,
    "groups of tokens": groups,
    "codebooks": codebooks,
    "guard against inf": lambda z, t, y: (
        (t.softmax(-1) * z.log_softmax(-1)).masked_fill(z.isinf(), 0).sum(-1)
    ),
    "acceptance": lambda z, t, y: torch.minimum(z.softmax(-1), t.softmax(-1)).sum(-1),
    "rank": lambda z, t, y: (z > z.gather(-1, y[..., None])).sum(-1) + z.amin(-1),
    "ensemble": lambda z, t, y: idioms.ce(z + 0.5 * t, y),
    "joined heads": lambda z, t, y: idioms.ce(torch.cat([z, t], 1), torch.cat([y, y], 1)),
    "joined vocabularies": lambda z, t, y: idioms.ce(torch.cat([z, t[..., 5:]], -1), y + 100),
    "usage of classes": lambda z, t, y: z.softmax(-1).mean((0, 1)).square().sum(),
    "moments": lambda z, t, y: (z.var(), z.std(-1), z.norm(dim=-1), z.median(-1).values),
    "standardised": lambda z, t, y: F.mse_loss(
        F.layer_norm(z, z.shape[-1:]), F.normalize(t, dim=-1)
    ),
    "cosine": lambda z, t, y: F.cosine_similarity(z, t, dim=-1),
    "expected embedding": lambda z, t, y: z.softmax(-1) @ embedding_of(z),
    "einsum": lambda z, t, y: torch.einsum("btv,btv->bt", z.sigmoid(), t),
    "binary": lambda z, t, y: F.binary_cross_entropy_with_logits(z, t.sigmoid()),
    "neighbours": lambda z, t, y: (z[:, 1:] - z.roll(1, 1)[:, 1:]).abs().mean(),
    "selected": lambda z, t, y: (
        z.masked_select(idioms.some(y)[..., None]).view(-1, z.shape[-1]).logsumexp(-1)
    ),
    "best token": lambda z, t, y: (
        *z.relu().log1p().max(1),
        t.min(dim=1, keepdim=True).values,
        z.argmax(),
    ),
    "repeated index": lambda z, t, y: z.gather(
        1, (y[:, :2, None] % 8).repeat(1, 1, z.shape[-1])
    ).std(-1),
    "along tokens": lambda z, t, y: (
        z.norm(dim=1),
        z.diff(dim=1).abs().sum(),
        F.dropout(t, training=False).sum(),
    ),
    "quantile": lambda z, t, y: z.quantile(0.9, dim=-1),
    "multi-label margin": lambda z, t, y: F.multilabel_soft_margin_loss(
        z[0], t[0].sigmoid(), weight=torch.arange(z.shape[-1], device=z.device) / 100
    ),
    "multi-class margin": lambda z, t, y: [
        F.multi_margin_loss(z[0], y[0]),
        F.multi_margin_loss(
            z[1], y[1], 2, 0.5, torch.arange(z.shape[-1]).to(z) / 100, reduction="none"
        ),
    ],
    "cosine loss": lambda z, t, y: F.cosine_embedding_loss(z[0], t[0], y[0] % 2 * 2 - 1),
    "padding filled": lambda z, t, y: (
        z * torch.ones_like(z, device=z.device).index_fill_(1, y[0, :2] % 8, 0)
    ).sum(-1),
    "older reductions": lambda z, t, y: (
        F.kl_div((z - t).log_softmax(-1), t.softmax(-1), size_average=False),
        F.cross_entropy(z[0], y[0], reduce=False),
        F.mse_loss(z, t, size_average=True),
    ),
    "all but the target": all_but_the_target,
    "a real mask": lambda z, t, y: z.masked_select(F.one_hot(y, z.shape[-1]).bool()).exp(),
    "batched products": lambda z, t, y: (
        torch.bmm(z.softmax(-1), embedding_of(z).expand(len(z), -1, -1)),
        z.softmax(-1).unsqueeze(-2) @ t.unsqueeze(-1),
    ),
    "dot products": lambda z, t, y: (
        torch.linalg.vecdot(z.sigmoid(), t),
        torch.inner(z, embedding_of(z).T),
        torch.einsum("btv,btv->b", z, t),
        torch.einsum("btv,btv", z, t),
        F.pairwise_distance(z, t),
    ),
    "pairs of moments": lambda z, t, y: (
        *torch.var_mean(z, -1),
        *torch.std_mean(z, -1, correction=0),
        *torch.std_mean(t, (0, 1), correction=0),
        *z.detach().aminmax(dim=-1),
    ),
    "padded rows": lambda z, t, y: pad_sequence(
        [z[0, :3], t[1]], batch_first=True, padding_value=2.0, padding_side="left"
    ).logsumexp(-1),
    "type": lambda z, t, y: z.type(z.type()).logsumexp(-1),
    "answers": lambda z, t, y: z[torch.arange(len(y)), y[:, 0] % 8][:, [3, 5, 8]].softmax(-1),
}


def heads(**options):
    return make(HERE, **options), make(HERE, seed=1, **options | {"width": 16})


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("budget", [None, "1MiB"])
def test_values_and_both_heads_gradients(name, budget):
    student, teacher = heads(dtype=torch.float64, bias=True, memory_budget=budget)
    expected = run(PROGRAMS[name], student, teacher, student.target, materialize=True)
    for _ in range(2):  # The second step keeps the logits if the first read them again and again.
        with staying_lazy():
            found = run(PROGRAMS[name], student, teacher, student.target)
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["JSD", "guard against inf", "banned classes", "neighbours"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
def test_accuracy(name, precision):
    student, teacher = heads(
        dtype=getattr(torch, precision, None) if precision != "autocast" else torch.float32
    )

    def ours(z, t, y):
        return PROGRAMS[name](z.float(), t.float(), y)

    autocast = torch.bfloat16 if precision == "autocast" else None
    with staying_lazy():
        check(ours, PROGRAMS[name], student, teacher, student.target, autocast=autocast)


@pytest.mark.parametrize(
    "name",
    [
        x
        for x in PROGRAMS
        if x not in ("groups of tokens", "answers", "best token", "repeated index", "a real mask")
    ],
)
def test_a_budget_covers_the_programs_temporaries(name):
    student, teacher = heads(tokens=(4, 64), width=8, classes=4096, memory_budget="2MiB")

    def step():
        run(PROGRAMS[name], student, teacher, student.target)

    step()
    gradients = sum(x.nbytes for each in (student, teacher) for x in each.tensors.values())
    assert _measure.peak_bytes(step, student.target.device) < 2 * 2**20 + 3 * gradients


def test_a_budget_that_is_too_small_is_refused():
    student, teacher = heads(memory_budget=1000)
    with pytest.raises(ValueError, match=r"memory_budget=1000 bytes is too small.*'1MiB'"):
        jsd(student.lazy(), teacher.lazy(), student.target)


def test_no_token():
    student, teacher = heads(tokens=(2, 0))
    found = run(lambda z, t: torch.minimum(z, t).sin().sum(), student, teacher)
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize("every", [2, 16], ids=["half", "a few"])
def test_tokens_that_get_no_gradient_leave_no_trace(every):
    """Each problem has its own head, whose second step keeps the logits."""
    clean, dirty = (make(HERE, tokens=(32,)) for _ in range(2))
    keep = torch.arange(32, device=HERE.device) % every > 0
    dirty.tensors["hidden"].detach()[~keep] = torch.nan
    for _ in range(2):
        results = (run(lambda z: z.sin().sum(-1)[keep], x) for x in (dirty, clean))
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.fixture
def graphs(monkeypatch):
    """Compiles programs of any size, on any device. Lists the graphs."""
    found, compile = [], torch.compile

    def backend(graph, inputs):
        found.append(graph)
        return torch._dynamo.lookup_backend("inductor" if HERE.device == "cuda" else "aot_eager")(
            graph, inputs
        )

    torch.compiler.reset()
    monkeypatch.setattr(program, "FEWEST_COMPILED", 0)
    monkeypatch.setattr(program, "may_compile", lambda device: True)
    monkeypatch.setattr(program, "_compiled", {})
    monkeypatch.setattr(program, "_failed", set())
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, backend=backend, **options)
    )
    return found


def test_a_new_token_count_or_temperature_compiles_nothing(graphs):
    counts = []
    for length, temperature in (7, 0.7), (12, 2), (30, 1.3):
        student, teacher = heads(tokens=(3, length), frozen=())
        arguments = student, teacher, student.target, temperature
        with staying_lazy():
            torch.testing.assert_close(
                run(jsd, *arguments), run(jsd, *arguments, materialize=True), rtol=1e-4, atol=1e-5
            )
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


@pytest.mark.parametrize(
    "name", ["nucleus", "Categorical", "rank", "carried over", "standardised", "expected embedding"]
)
def test_compiled_programs(graphs, name):
    student, teacher = heads(dtype=torch.float64)
    with staying_lazy():
        found = run(PROGRAMS[name], student, teacher, student.target)
    expected = run(PROGRAMS[name], student, teacher, student.target, materialize=True)
    torch.testing.assert_close(found, expected)
    assert graphs


def test_a_compiled_program_passes_the_gradient_through_writes_that_are_not_recorded(graphs):
    def code(z, t, y):
        z.data[..., :3] = -math.inf
        z.data.clamp_(min=-1)
        return z.sin().sum(-1)

    student, teacher = heads(dtype=torch.float64)
    with staying_lazy():
        found = run(code, student, teacher, student.target)
    torch.testing.assert_close(found, run(code, student, teacher, student.target, materialize=True))
    assert graphs


def test_a_changing_exponent_is_compiled_only_a_few_times(graphs, monkeypatch):
    monkeypatch.setattr(program, "_MOST_VARIANTS", 1)
    head, hidden = tokenloss.Head(8, 50, lazy=True, strict=True), torch.randn(6, 8)
    head, hidden = head.to(HERE.device), hidden.to(HERE.device)
    with pytest.warns(UserWarning, match="keeps changing"):
        found = [head(hidden).softmax(-1).pow(x).sum(-1) for x in (1.5, 1.25, 1.125)]
    assert len(graphs) == 1
    torch.testing.assert_close(found[2], (hidden @ head.weight.T).softmax(-1).pow(1.125).sum(-1))


def test_a_program_that_cannot_be_compiled_runs_eagerly_and_says_so_once(graphs, monkeypatch):
    def broken(*_):
        raise OSError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    head, hidden = tokenloss.Head(8, 50, lazy=True, strict=True), torch.randn(6, 8)
    with pytest.warns(UserWarning, match="could not compile.*no compiler") as caught:
        found = [head(hidden).sin().sum(-1) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(found[1], F.linear(hidden, head.weight).sin().sum(-1))


@pytest.mark.filterwarnings("ignore:tokenloss")
@pytest.mark.parametrize("name", ["JSD", "sorted distance", "joined heads", "usage of classes"])
def test_programs_in_compiled_code_are_right(name):
    torch.compiler.reset()
    student, teacher = heads(dtype=torch.float64)

    def function(hidden, weight, theirs, their_weight, y):
        z, t = tokenloss.linear(hidden, weight), tokenloss.linear(theirs, their_weight)
        return PROGRAMS[name](z, t, y)

    arguments = *student.tensors.values(), *teacher.tensors.values(), student.target
    compiled = torch.compile(function, backend="aot_eager")
    torch.testing.assert_close(run(compiled, *arguments), run(function, *arguments))
