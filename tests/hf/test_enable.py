import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import accelerate
import pytest
import torch
import transformers
from torch.nn.utils import parametrize

from hf.models import DEVICE, VOCAB, assert_same, batch, build, our_warnings, step
from tokenloss import Head, cross_entropy, hf


def test_importing_needs_no_hugging_face_library():
    code = (
        "import sys, tokenloss.hf\n"
        "assert not {'transformers', 'peft', 'trl', 'accelerate'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}\n{code}"], check=True)


def test_both_backends(place):
    model = hf.enable(build("gemma2"), lazy=False, strict=True, backend=place.backend)
    assert_same(step(model, batch()), step(build("gemma2"), batch()))


def test_the_logits_are_never_allocated():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not result.is_meta:
                self.size = max(self.size, result.numel())
            return result

    model, inputs = build("gemma2", vocab_size=4096), batch(rows=32, length=32)
    with Largest() as stock:
        step(model, inputs)
    with Largest() as ours:
        step(hf.enable(model, lazy=False, memory_budget="6MiB", backend="torch"), inputs)
    assert stock.size == 32 * 32 * 4096
    assert ours.size < stock.size / 2


def test_logits_are_real_without_labels_in_eval_and_in_generate():
    stock, model, inputs = build("gemma2"), hf.enable(build("gemma2"), lazy=False), batch()
    ids = inputs["input_ids"]
    assert torch.equal(model(ids).logits, stock(ids).logits)
    assert torch.equal(model.eval()(**inputs).logits, stock.eval()(**inputs).logits)
    assert torch.equal(*(x.generate(ids, max_new_tokens=3) for x in (model, stock)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_loss_only_evaluation(mode):
    with mode():
        output = hf.enable(build().eval(), lazy=False, eval_logits=False, strict=True)(**batch())
    assert output.logits is None
    torch.testing.assert_close(output.loss, build().eval()(**batch()).loss.detach())


def test_positional_labels_and_tuple_outputs():
    model, inputs = build(), batch()
    arguments = inputs["input_ids"], None, None, None, None, inputs["labels"]
    stock = model(*arguments, return_dict=False)
    ours = hf.enable(model, lazy=False, strict=True)(*arguments, return_dict=False)
    assert len(ours) == len(stock)
    assert ours[1] is None
    torch.testing.assert_close(ours[0], stock[0])


def test_the_loss_may_be_scaled_in_place():
    gradients = []
    for model in build(), hf.enable(build(), lazy=False):
        loss = model(**batch()).loss
        loss *= 3
        gradients.append(torch.autograd.grad(loss, model.lm_head.weight))
    torch.testing.assert_close(*gradients)


def test_nothing_of_a_step_waits_for_the_garbage_collector():
    model, hidden = hf.enable(build("gemma2"), lazy=False), []
    model.lm_head.register_forward_pre_hook(lambda _, args: hidden.append(weakref.ref(args[0])))
    gc.disable()
    try:
        step(model, batch())
        assert [reference() for reference in hidden] == [None]
    finally:
        gc.enable()


def test_a_batch_with_no_label_gives_zero():
    inputs = batch()
    inputs["labels"].fill_(-100)
    output, gradients = step(hf.enable(build(), lazy=False), inputs)
    assert output.loss == 0
    assert not any(gradient.any() for gradient in gradients.values())


def test_disable_leaves_no_trace():
    model = build()
    before = set(vars(model)), set(vars(model.lm_head)), inspect.signature(model.forward)
    step(hf.enable(hf.enable(model, lazy=False), lazy=False), batch())
    assert inspect.signature(model.forward) == before[2]
    assert hf.disable(hf.disable(model)) is model
    assert (set(vars(model)), set(vars(model.lm_head))) == before[:2]
    assert b"tokenloss" not in pickle.dumps(model)
    assert torch.equal(model(**batch()).logits, build()(**batch()).logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_enabled_and_independent(clone):
    model = hf.enable(build(), lazy=False, strict=True)
    model(**batch())
    twin = clone(model)
    ours = step(twin, batch())
    assert ours[0].logits is None
    assert model.lm_head.weight.grad is None
    assert_same(ours, step(build(), batch()))
    assert hf.disable(twin)(**batch()).logits is not None
    assert model(**batch()).logits is None


def test_it_saves_the_same_files(tmp_path):
    model = hf.enable(build(), lazy=False)
    step(model, batch())
    model.save_pretrained(tmp_path / "ours")
    build().save_pretrained(tmp_path / "stock")
    ours, stock = ({x.name: x.read_bytes() for x in y.iterdir()} for y in tmp_path.iterdir())
    assert ours == stock


def test_the_head_may_be_replaced_later():
    models = build(), hf.enable(build(), lazy=False, strict=True)
    for model in models:
        torch.manual_seed(0)
        model.set_output_embeddings(torch.nn.Linear(64, VOCAB, device=DEVICE))
        model.resize_token_embeddings(VOCAB + 9, mean_resizing=False)
    assert_same(step(models[1], batch()), step(models[0], batch()))


def test_an_offloaded_head_is_fused():
    model = hf.enable(build(), lazy=False, strict=True)
    accelerate.cpu_offload(model, torch.device(DEVICE))
    assert model.lm_head.weight.is_meta
    for _ in range(2):
        torch.testing.assert_close(model(**batch()).loss, build()(**batch()).loss)


class Doubled(torch.nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


class Packed(torch.nn.Parameter):
    """As torchao's quantised weights are: a subclass, in an ordinary nn.Linear."""

    __torch_function__ = torch.nn.Parameter.__torch_function__


def pack(head):
    head.weight.__class__ = Packed


ODD_HEADS = {
    "not a plain nn.Linear": lambda head: setattr(head, "__class__", Doubled),
    "has been replaced": lambda head: setattr(head, "forward", lambda x: 2 * x @ head.weight.T),
    "quantised": pack,
}


@pytest.mark.parametrize("reason", ODD_HEADS)
def test_a_head_that_cannot_be_fused_runs_as_it_is_and_says_so(reason):
    model = build()
    ODD_HEADS[reason](model.lm_head)
    stock = step(model, batch())
    with our_warnings() as warnings:
        ours = step(hf.enable(model, lazy=False), batch())
    assert len(warnings) == 1
    assert reason in warnings[0]
    assert_same(ours, stock)
    with pytest.raises(RuntimeError, match=reason):
        hf.enable(model, lazy=False, strict=True)(**batch())


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("change", [lambda z: z * 2, lambda z: z.mul_(2), lambda z: z[:, :]])
def test_a_hook_that_changes_the_logits_is_followed(change, lazy):
    models = hf.enable(build(), lazy=lazy, strict=True), build()
    for model in models:
        model.lm_head.register_forward_hook(lambda *x: change(x[2]))
    assert_same(*(step(x, batch()) for x in models))
    assert hf.status(models[0]).fused == 1


def test_a_replaced_forward_of_an_offloaded_head_still_runs():
    model = build()
    ODD_HEADS["has been replaced"](model.lm_head)
    expected = model(**batch()).loss
    accelerate.cpu_offload(model, torch.device(DEVICE))
    with pytest.warns(UserWarning, match="has been replaced"):
        torch.testing.assert_close(hf.enable(model)(**batch()).loss, expected)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_random_parametrisation_is_drawn_once(lazy):
    models = hf.enable(build(), lazy=lazy, strict=True), build()
    for model in models:
        parametrize.register_parametrization(model.lm_head, "weight", torch.nn.Dropout(0.5))
    assert_same(*(step(x, batch()) for x in models))


@pytest.mark.parametrize("flag", ["lazy", "strict", "eval_logits"])
def test_a_flag_must_be_a_bool(flag):
    with pytest.raises(TypeError, match=f"{flag} must be True or False, but is 'false'"):
        hf.enable(build(), **{flag: "false"})


@pytest.mark.parametrize("flag", ["bias", "lazy", "strict"])
def test_a_flag_of_a_head_must_be_a_bool(flag):
    with pytest.raises(TypeError, match=f"{flag} must be True or False, but is 'false'"):
        Head(2, 2, **{flag: "false"})


def test_a_model_with_no_head_says_so():
    model = hf.enable(
        build(auto=transformers.AutoModelForTokenClassification), lazy=False, strict=True
    )
    with pytest.raises(RuntimeError, match="no head"):
        model(**batch())


def test_a_missing_transformers_comes_with_its_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="pip install transformers"):
        hf.enable(torch.nn.Linear(2, 2), lazy=False)


def test_refusals():
    with pytest.raises(TypeError, match="transformers model"):
        hf.enable(torch.nn.Linear(2, 2), lazy=False)
    with pytest.raises(TypeError, match="softcap=30"):
        hf.enable(build(), lazy=False, softcap=30)
    with pytest.raises(TypeError, match=r"no option 'lasy'\. It takes lazy, .*s, memory_budget, "):
        hf.enable(build(), lasy=True)
    with pytest.raises(ValueError, match="memory_budget"):
        hf.enable(build(), lazy=False, memory_budget="plenty")
    inputs = batch()
    inputs["labels"][0, -1] = VOCAB
    with pytest.raises(ValueError, match=f"holds {VOCAB}"):
        hf.enable(build().cpu(), lazy=False)(**{name: x.cpu() for name, x in inputs.items()})


def test_forward_may_be_called_directly():
    model = hf.enable(build(), lazy=False, strict=True)
    ours = step(model, batch(), model.forward)
    assert ours[0].logits is None
    assert_same(ours, step(build(), batch()))


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("change", [Identity.apply, torch.Tensor.bfloat16, torch.sin, torch.tril])
def test_the_head_is_called_once_whatever_its_hook_does(change):
    model, calls = hf.enable(build(), lazy=False), []
    model.lm_head.register_forward_hook(lambda *x: calls.append(1) or change(x[2]))
    with our_warnings() as warnings:
        ours = step(model, batch())
    assert len(calls) == 1
    assert ours[0].loss.dtype == torch.float32
    assert (ours[0].logits is None) == (not warnings) == (change is not torch.tril)
    stock = build()
    if change in (torch.sin, torch.tril):
        stock.lm_head.register_forward_hook(lambda *x: change(x[2]))
    assert_same(ours, step(stock, batch()))


@pytest.mark.parametrize("own", ["loss", "head"])
def test_a_model_that_uses_this_library_itself_is_fused(own):
    model = build()
    if own == "loss":
        model.loss_function = lambda logits, labels, **_: cross_entropy(logits, labels, shift=True)
    else:
        model.lm_head = Head.from_linear(model.lm_head, softcap=0.5)
    stock = step(model, batch())
    ours = step(hf.enable(model, lazy=False, strict=True), batch())
    assert ours[0].logits is None
    assert_same(ours, stock)


@pytest.mark.parametrize("enable_first", [False, True])
def test_accelerate_may_wrap_and_unwrap_the_forward(enable_first):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    model = accelerator.prepare(hf.enable(build(), lazy=False) if enable_first else build())
    for _ in range(2):
        assert hf.enable(model, lazy=False, strict=True)(**batch()).logits is None
        assert hf.status(model).fused == 1
        assert hf.disable(model)(**batch()).logits is not None
    hf.enable(accelerator.unwrap_model(model, keep_fp32_wrapper=False), lazy=False)
    assert model(**batch()).logits is None
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_replica_of_data_parallel_runs_its_own_modules():
    model = hf.enable(build(), lazy=False, strict=True)
    replica = model._replicate_for_data_parallel()
    replica.lm_head = copy.deepcopy(model.lm_head)
    replica(**batch()).loss.backward()
    assert model.lm_head.weight.grad is None
    assert replica.lm_head.weight.grad.any()
    assert hf.status(model).fused == 1


def test_a_replica_of_the_head_uses_its_own_weight():
    model, hidden = hf.enable(build()), torch.ones(64, device=DEVICE)
    replica = model.lm_head._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * model.lm_head.weight, None
    torch.testing.assert_close(replica(hidden), 2 * model.lm_head(hidden).materialize())


def test_a_deleted_model_is_freed_at_once():
    model = hf.enable(build())
    step(model, batch())
    references = weakref.ref(model), weakref.ref(model.lm_head)
    gc.disable()
    try:
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
