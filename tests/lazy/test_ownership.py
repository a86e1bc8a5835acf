"""Lazy logits keep the values of the moment at which they were made, or raise."""

import copy
import gc
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tokenloss
from lazy import idioms
from reference import HERE, make
from tokenloss import _measure
from tokenloss.backends.torch import TorchBackend
from tokenloss.engine import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:tokenloss")
on_a_cpu = pytest.mark.parametrize("device", ["cpu"])  # A failed assert would end a GPU's context.

USES = {
    "loss": lambda z, y: tokenloss.cross_entropy(z, y),
    "plain loss": idioms.ce,
    "materialize": lambda z, y: z.materialize() if isinstance(z, tokenloss.Logits) else z,
    "index": lambda z, y: tokenloss.logprobs(z[[0, 1]], y[:2]),
    "argmax": lambda z, y: z.argmax(-1),
    "gather": lambda z, y: z.gather(-1, y[..., None]),
    "program": lambda z, y: z.sin().sum(-1),
    "classes": lambda z, y: z[..., 100:].logsumexp(-1),
    "support": lambda z, y: tokenloss.logprobs(z, y, support=y[..., None] // 2),
    "top_k": lambda z, y: tokenloss.top_k(z, 3).ids,
    "fall-back": lambda z, y: z.tril(),
}
OPTIMIZERS = {
    "SGD": lambda x: torch.optim.SGD(x, lr=1.0),
    "AdamW": lambda x: torch.optim.AdamW(x, lr=1.0),
    "fused Adam": lambda x: torch.optim.Adam(x, lr=1.0, fused=True),
}


def problem_on(device=HERE.device, source="linear", **options):
    place = type(HERE)(device=device, backend="auto")
    return make(place, source, torch.float64, **options)


def with_gradients(value, tensors):
    return value, value.requires_grad and torch.autograd.grad(value.sum(), list(tensors))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_small_operands_may_change(use, mode):
    with mode():
        problem = problem_on(bias=True, rank=2)
        expected = with_gradients(
            USES[use](problem.full(), problem.target), problem.tensors.values()
        )
        logits = problem.lazy()
        for name in "hidden", "bias", "down", "up":
            problem.tensors[name].detach().add_(1)
        problem.tensors["weight"].data = problem.tensors["weight"].data * 2
        found = with_gradients(USES[use](logits, problem.target), problem.tensors.values())
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_logits_outlast_an_optimisers_step(name, use):
    problem = problem_on(bias=True)
    optimizer = OPTIMIZERS[name](list(problem.tensors.values()))
    expected, logits = USES[use](problem.full(), problem.target), problem.lazy()
    idioms.ce(logits, problem.target).backward()
    optimizer.step()
    torch.testing.assert_close(USES[use](logits, problem.target), expected)


@pytest.mark.parametrize("trained", ["weight", "bias"])
@pytest.mark.parametrize("way", ["closure", "compiled model", "one graph", "compiled reader"])
def test_a_heads_logits_outlast_the_step(way, trained):
    torch.compiler.reset()
    head = tokenloss.Head(8, 50, bias=True, lazy=True, strict=True, device=HERE.device)
    head.weight.requires_grad_(trained == "weight")
    optimizer = OPTIMIZERS["fused Adam"]([getattr(head, trained)])
    hidden, target = torch.randn(6, 8, device=HERE.device), torch.arange(6, device=HERE.device)

    def model(hidden):  # as in nanoGPT
        logits = head(hidden)
        return logits, F.cross_entropy(logits.view(-1, 50), target)

    def read(logits):
        return logits.logsumexp(-1)

    if way in ("compiled model", "one graph"):
        model = torch.compile(model, backend="aot_eager", fullgraph=way == "one graph")
    if way == "compiled reader":
        read = torch.compile(read, backend="aot_eager")
    for _ in range(2):
        expected, made = F.linear(hidden, head.weight, head.bias).logsumexp(-1), []

        def closure(made=made):
            made += model(hidden)
            made[1].backward()

        optimizer.step(closure) if way == "closure" else (closure(), optimizer.step())
        torch.testing.assert_close(read(made[0] * 1.0), expected)


def test_a_whole_step_may_be_compiled():
    torch.compiler.reset()
    stock = torch.nn.Linear(8, 50, device=HERE.device)
    ours = tokenloss.Head.from_linear(copy.deepcopy(stock), lazy=True, strict=True)
    hidden, target = torch.randn(6, 8, device=HERE.device), torch.arange(6, device=HERE.device)
    for head in stock, ours:
        optimizer = torch.optim.SGD(head.parameters(), lr=0.5)

        def step(head=head, optimizer=optimizer):
            loss = F.cross_entropy(head(hidden), target)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step = torch.compile(step, backend="aot_eager") if head is ours else step
        for _ in range(3):
            step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_a_teacher_may_be_trained_before_the_students_backward():
    student, teacher = problem_on(), problem_on(seed=1)
    optimizer = OPTIMIZERS["AdamW"]([teacher.tensors["weight"]])

    def gradients(logits_of):
        theirs = logits_of(teacher)
        loss = tokenloss.kl_divergence(logits_of(student), theirs.detach(), reduction="none").sum()
        if isinstance(theirs, tokenloss.Logits):
            idioms.ce(theirs, teacher.target).backward()
            optimizer.step()
        return torch.autograd.grad(loss, list(student.tensors.values()))

    expected = gradients(lambda x: x.full())
    student.options["memory_budget"] = "400KiB"  # so that backward reads the teacher again
    torch.testing.assert_close(gradients(lambda x: x.lazy()), expected)


@pytest.mark.parametrize("kept", ["nothing", "the loss", "the logits"])
def test_a_step_copies_the_weight_only_while_logits_need_it(kept):
    head = tokenloss.Head(512, 4096, lazy=True, device=HERE.device)
    hidden, target = torch.randn(8, 512, device=HERE.device), torch.arange(8, device=HERE.device)
    optimizer, held = torch.optim.SGD(head.parameters(), lr=0.1), {}

    def backward():
        logits = head(hidden)
        loss = F.cross_entropy(logits, target) + logits.logsumexp(-1).mean()
        loss.backward()
        held["results"] = {"nothing": None, "the loss": loss, "the logits": logits}[kept]

    backward()
    copies = _measure.peak_bytes(optimizer.step, hidden.device) / head.weight.nbytes
    assert round(copies) == (kept == "the logits")


@pytest.mark.parametrize("detaches", [False, True])
def test_the_next_training_call_drops_the_copy_unless_the_logits_were_detached(detaches):
    head, hidden = tokenloss.Head(8, 50, lazy=True), torch.randn(6, 8)
    expected, logits = F.linear(hidden, head.weight).sin().sum(-1), head(hidden)
    logits.logsumexp(-1).sum().backward()
    old = logits.detach() if detaches else logits
    torch.optim.SGD(head.parameters(), lr=1.0).step()
    with torch.no_grad():
        head(hidden)
    torch.testing.assert_close(old.sin().sum(-1), expected)
    head(hidden)
    if detaches:
        torch.testing.assert_close(old.sin().sum(-1), expected)
    else:
        with pytest.raises(RuntimeError, match=r"stale.*next called with gradients"):
            old.sin().sum(-1)


def test_a_result_from_the_last_token_is_real():
    head, hidden = tokenloss.Head(8, 50, lazy=True, strict=True), torch.randn(3, 6, 8)
    expected, logits = F.linear(hidden, head.weight).softmax(-1), head(hidden)
    kept = logits[:, -1].softmax(-1), logits[torch.arange(3), torch.tensor([5, 5, 5])].softmax(-1)
    head.weight.detach().zero_()
    torch.testing.assert_close(kept, (expected[:, -1],) * 2)


CHANGES = {
    "in place": lambda x: x.detach()[5, 3].add_(1),
    "all through data": lambda x: x.data.mul_(0.9),
    "one row through data": lambda x: x.data[201].zero_(),
    "one entry through data": lambda x: x.data[201, 20].add_(1e-9),
    "two entries swapped": lambda x: x.data[201, 20:22].copy_(x.data[201, 20:22].flip(0)),
    "one column through data": lambda x: x.data[:, 13].zero_(),
    "freed": lambda x: x.untyped_storage().resize_(0),
}


@on_a_cpu
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("change", CHANGES)
def test_any_other_change_of_the_weight_raises(change, use, device):
    problem = problem_on(device, width=64)
    logits, problem.target[0, 0] = problem.lazy(), 201
    CHANGES[change](problem.tensors["weight"])
    with pytest.raises(RuntimeError, match="stale: the head's weight"):
        USES[use](logits, problem.target)


@pytest.mark.parametrize("use", USES)
def test_a_write_that_changes_no_value_does_no_harm(use):
    problem = problem_on()
    logits, weight = problem.lazy(), problem.tensors["weight"]
    weight.detach().copy_(weight.clone())  # as `load_state_dict` may
    expected = USES[use](problem.full(), problem.target)
    torch.testing.assert_close(USES[use](logits, problem.target), expected)


@pytest.mark.parametrize("change", ["in place", "one entry through data"])
def test_real_logits_save_the_weight_through_hooks_that_copy_it(change):
    def gradients(logits_of):
        problem = problem_on(width=64)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            loss = logits_of(problem).cumsum(1).square()
        CHANGES[change](problem.tensors["weight"])
        return with_gradients(loss, problem.tensors.values())

    found, expected = gradients(lambda x: x.lazy()), gradients(lambda x: x.full())
    torch.testing.assert_close(found, expected, rtol=1e-13, atol=1e-9)


def test_a_change_is_noticed_after_a_fall_back_in_a_checkpoint():
    problem = problem_on()
    loss = checkpoint(lambda z: z.cumsum(1).sum(), problem.lazy(), use_reentrant=False)
    problem.tensors["weight"].detach().mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


@on_a_cpu
@pytest.mark.parametrize("export", ["numpy", "__array__", "dlpack"])
@pytest.mark.parametrize("index", [(0, 3), (slice(None), -1), (..., slice(5))], ids=str)
def test_an_array_of_a_slice_shares_its_memory(index, export, device):
    def run(z):
        array = torch.from_dlpack(z[index]) if export == "dlpack" else getattr(z[index], export)()
        array[..., 3] = 100
        z += 1
        return z.logsumexp(-1), array

    problem = problem_on(device, frozen=("hidden", "weight"))
    torch.testing.assert_close(run(problem.lazy()), run(problem.full()))


def test_a_step_copies_a_weight_and_its_transpose_apart():
    weight, hidden = torch.nn.Parameter(torch.randn(30, 30)), torch.randn(4, 30)
    pairs = [[x(hidden, y) for y in (weight, weight.T)] for x in (tokenloss.linear, F.linear)]
    sparse = torch.nn.Parameter(torch.eye(3).to_sparse_csr())
    with torch.no_grad():
        unrelated = tokenloss.linear(hidden, weight.clone())  # so that the parameters are searched
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight, sparse], lr=1.0).step()
    del unrelated
    torch.testing.assert_close(*[[z.logsumexp(-1) for z in pair] for pair in pairs])


def test_a_weight_may_be_swapped_after_its_logits_have_gone():
    weight, other = torch.zeros(30, 8), torch.ones(30, 8)
    tokenloss.linear(torch.randn(4, 8), weight).logsumexp(-1)
    torch.utils.swap_tensors(weight, other)
    assert weight.all()


@on_a_cpu
@pytest.mark.parametrize("use", ["gather", "classes"])
def test_a_change_of_a_row_that_is_not_read_does_no_harm(use, device):
    problem = problem_on(device)
    target = problem.target.clamp(min=6)
    expected = with_gradients(USES[use](problem.full(), target), problem.tensors.values())
    logits = problem.lazy()
    problem.tensors["weight"].data[5] = torch.nan
    found = with_gradients(USES[use](logits, target), problem.tensors.values())
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("piece", ["single logits", "classes", "existing logits", "their loss"])
def test_a_loop_checks_only_the_rows_that_it_reads(piece, monkeypatch):
    ids, counts, checksums = torch.tensor([3]), [], TorchBackend.checksums
    matrix = torch.randn(4800, 8)
    z = tokenloss.linear(torch.randn(16, 8), matrix)
    rows = tokenloss.dense(matrix).view(16, 300, 8)
    read = {
        "single logits": lambda at: z[at].gather(-1, ids + at),
        "classes": lambda at: z[:, 300 * at : 300 * at + 300].logsumexp(-1),
        "existing logits": lambda at: rows[at].sin().sum(),
        "their loss": lambda at: tokenloss.cross_entropy(rows[at], ids.expand(300)),
    }[piece]

    def counting(bits, places, out, room):
        counts.append(len(out))
        checksums(bits, places, out, room)

    monkeypatch.setattr(TorchBackend, "checksums", staticmethod(counting))
    for at in range(16):
        read(at)
    assert 0 < sum(counts) <= 4 * len(matrix)


@on_a_cpu
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("use", ["loss", "loss of a slice", "program", "real operand"])
def test_one_changed_entry_of_existing_logits_raises(use, when, device):
    problem = problem_on(device, "dense", tokens=(4, 128))
    real, target = problem.tensors["logits"], problem.target
    logits = problem_on(device, tokens=(4, 128)).lazy() * real if "real" in use else problem.lazy()
    if "slice" in use:
        logits, target = logits[:, 1:], target[:, 1:]

    def loss():
        found = tokenloss.token_stats(logits, target).logprob if "loss" in use else logits.sin()
        return found.sum()

    run = loss if when == "forward" else loss().backward
    real.data[2, 77, 45] += 1
    with pytest.raises(RuntimeError, match="too large to copy"):
        run()


@on_a_cpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("source", ["linear", "dense"])
@pytest.mark.parametrize("use", ["loss", "materialize", "index", "program"])
def test_a_change_is_noticed_in_any_grad_mode(mode, source, use, device):
    with mode():
        problem = problem_on(device, source)
        logits = problem.lazy()
        problem.tensors["weight" if source == "linear" else "logits"].detach().mul_(2)
        with pytest.raises(RuntimeError, match="stale"):
            USES[use](logits, problem.target)


@on_a_cpu
@pytest.mark.parametrize("use", ["loss", "materialize", "argmax"])
def test_compiled_code_notices_a_change(use, device):
    torch.compiler.reset()
    problem = problem_on(device)
    function = torch.compile(USES[use], backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        function(problem.lazy(), problem.target), USES[use](problem.full(), problem.target)
    )
    logits = problem.lazy()
    problem.tensors["weight"].data[201, 20] += 1
    with pytest.raises(RuntimeError, match="stale"):
        function(logits, problem.target)


@on_a_cpu
@pytest.mark.parametrize("side", [0, 1], ids=["student", "teacher"])
@pytest.mark.parametrize("kind", ["kernel", "compiled kernel", "program"])
def test_backward_notices_a_change(side, kind, device):
    torch.compiler.reset()
    problems = [problem_on(device, seed=seed, memory_budget="400KiB") for seed in (0, 1)]

    def loss(*tensors):
        z, t = (tokenloss.linear(*x, memory_budget="400KiB") for x in (tensors[:2], tensors[2:]))
        if kind == "program":
            return torch.minimum(z, t.detach()).sum()
        return tokenloss.kl_divergence(z, t, reduction="none").sum()

    if kind == "compiled kernel":
        loss = torch.compile(loss, backend="aot_eager", fullgraph=True)
    value = loss(*(x for problem in problems for x in problem.tensors.values()))
    problems[side].tensors["weight"].data[201, 20] += 1
    with pytest.raises(RuntimeError, match="stale"):
        value.backward()


@pytest.mark.parametrize("use", ["loss", "plain loss", "program", "materialize"])
def test_a_change_in_place_before_backward_is_refused(use):
    problem = problem_on()
    loss = USES[use](problem.lazy(), problem.target).sum()
    problem.tensors["weight"].detach().mul_(2)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_gpu_notices_a_change_through_data(when):
    code = f"""
import torch, tokenloss
hidden, weight = (torch.randn(n, 64, device="cuda", requires_grad=True) for n in (32, 500))
logits = tokenloss.linear(hidden, weight)
loss = logits.sin().sum() if {when == "backward"} else None
weight.data[77, 45] += 1
(logits.logsumexp(-1).sum() if loss is None else loss).backward()
torch.cuda.synchronize()
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode
    assert "stale" in done.stdout + done.stderr


@pytest.mark.parametrize("use", ["loss", "plain loss", "program"])
@pytest.mark.parametrize("was_trained", [False, True])
def test_requires_grad_counts_as_it_was(was_trained, use):
    def gradient(logits_of):
        problem = problem_on()
        weight = problem.tensors["weight"].requires_grad_(was_trained)
        logits = logits_of(problem)
        weight.requires_grad_(not was_trained)
        loss = USES[use](logits, problem.target).sum()
        weight.requires_grad_(True)
        loss.backward()
        return weight.grad

    torch.testing.assert_close(gradient(lambda x: x.lazy()), gradient(lambda x: x.full()))


def test_arguments_may_change_afterwards():
    def columns(z):
        at, found = torch.tensor(0), []
        for _ in range(3):
            found.append(z[:, at])
            at += 1
        return torch.stack(found).tril()

    problem = problem_on()
    torch.testing.assert_close(columns(problem.lazy()), columns(problem.full()))


@on_a_cpu
def test_a_large_real_operand_is_watched_and_not_copied(device):
    problem = problem_on(device, tokens=(4, 128))
    other = torch.ones(4, 128, 301, dtype=torch.float64)
    product = problem.lazy() * other
    other += 1
    with pytest.raises(RuntimeError, match="too large to copy"):
        product.sum()


def test_logits_from_inference_mode_may_meet_a_learned_temperature():
    problem = problem_on()
    temperature = torch.tensor(0.7, dtype=torch.float64, device=HERE.device, requires_grad=True)
    with torch.inference_mode():
        pair = problem.lazy()[:, 1:], problem.full()[:, 1:]
    found = (with_gradients((z.clone() / temperature).logsumexp(-1), [temperature]) for z in pair)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda z: pickle.loads(pickle.dumps(z))])
def test_a_copy_has_the_values(duplicate):
    problem = problem_on(frozen=("hidden", "weight"))
    found = duplicate([problem.lazy(), problem.lazy()[:, -1]])
    torch.testing.assert_close(found, [problem.full(), problem.full()[:, -1]])


@pytest.mark.parametrize("option", ["skip_masked", "accumulate", "overwrite"])
def test_a_flag_must_be_a_bool(option):
    with pytest.raises(TypeError, match=f"{option} must be True or False"):
        problem_on(
            source="dense" if option == "overwrite" else "linear", **{option: "false"}
        ).lazy()


def test_a_running_average_holds_few_copies_of_the_weight():
    stock, hidden = torch.nn.Linear(64, 300), torch.randn(4, 64)
    averages = []
    gc.collect()  # Steps would copy the weights of earlier tests' logits too.
    for head in stock, tokenloss.Head.from_linear(copy.deepcopy(stock), lazy=True):
        optimizer, average, before = torch.optim.SGD(head.parameters(), lr=0.1), 0, copies()
        for _ in range(8):
            logits = head(hidden)
            average = 0.9 * average + 0.1 * logits.detach().softmax(-1)
            (logits.logsumexp(-1).sum() + (logits.softmax(-1) * average).sum()).backward()
            optimizer.step()
            assert copies() - before <= 2
        averages.append(average.sum(0))
    torch.testing.assert_close(*averages)


def copies():
    return sum(x.values is not None for x in fingerprint._copied)


@pytest.mark.parametrize("where", ["inside", "afterwards"])
def test_a_checkpoint_may_use_logits_that_fall_back(where):
    def gradients(logits_of):
        def loss(z):
            return idioms.ce(z, problem.target) + (z.cumsum(1).mean() if where == "inside" else 0)

        logits = logits_of(problem := problem_on())
        value = checkpoint(loss, logits, use_reentrant=False)
        logits.detach().tolist()
        return with_gradients(value, problem.tensors.values())

    torch.testing.assert_close(gradients(lambda x: x.lazy()), gradients(lambda x: x.full()))


STORED = {
    "some tokens": lambda head, x, z: z[torch.arange(len(z)) % 13 == 0].detach(),
    "a copy": lambda head, x, z: z[:3].detach().cpu().clone(),
    "a mean": lambda head, x, z: z[:4].detach().softmax(-1).mean(0, keepdim=True).T,
    "without gradients": torch.no_grad()(lambda head, x, z: head(x[:3])),
}


@pytest.mark.parametrize("name", STORED)
def test_small_stored_logits_do_not_hold_a_weight_for_each_step(name):
    torch.manual_seed(0)
    stock = torch.nn.Linear(16, 300, device=HERE.device, dtype=torch.float64)
    ours = tokenloss.Head.from_linear(copy.deepcopy(stock), lazy=True)
    hidden = torch.randn(30, 16, device=HERE.device, dtype=torch.float64)
    logs = [], []
    gc.collect()
    before = len(fingerprint._copied)
    for head, log in zip((stock, ours), logs, strict=True):
        optimizers = [torch.optim.SGD([x], lr=1.0) for x in head.parameters()]
        for _ in range(20):
            z = head(hidden)
            z.logsumexp(-1).mean().backward()
            stored = STORED[name](head, hidden, z)
            log.append((stored, stored[:1]))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert len(fingerprint._copied) <= before + 2
    for log in logs:
        log[0][0].mul_(2)  # Its view must see this.
    found, expected = ([x.cpu().tolist() for pair in log for x in pair] for log in logs)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("keeps_gradient", [False, True])
def test_stored_logits_and_their_views_of_any_age_share_memory(keeps_gradient):
    head = tokenloss.Head(16, 300, lazy=True, device=HERE.device, dtype=torch.float64)
    hidden = torch.randn(3, 16, device=HERE.device, dtype=torch.float64)
    optimizer, expected = torch.optim.SGD(head.parameters(), lr=1.0), F.linear(hidden, head.weight)
    with torch.set_grad_enabled(keeps_gradient):
        views = [head(hidden)]
    for _ in range(5):
        views.append(views[-1].detach())
        head(hidden).logsumexp(-1).sum().backward()
        optimizer.step()
        views[-1].mul_(2)
        expected = 2 * expected
    for view in views:
        torch.testing.assert_close(view.logsumexp(-1), expected.logsumexp(-1))
