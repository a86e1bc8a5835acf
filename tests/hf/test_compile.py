import pytest
import torch

from hf.models import DEVICE, VOCAB, assert_same, batch, build, our_warnings, policy_step, step
from tokenloss import hf


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def small(kind="gemma2"):
    layers = {"layer_types": ["full_attention"]} if kind == "gemma2" else {}
    return build(kind, use_cache=False, num_hidden_layers=1, **layers)


def compiled(model, hooks_too=False, **options):
    """With `hooks_too` the hooks are in the forward's graph, as under any compiled wrapper."""
    function = (lambda **inputs: model(**inputs)) if hooks_too else model
    function = torch.compile(function, backend="aot_eager", **options)
    return lambda inputs: step(model, inputs, function)


@pytest.mark.parametrize("hooks_too", [False, True])
def test_one_graph_that_stays_fused_and_is_reused(hooks_too):
    run = compiled(hf.enable(small(), lazy=False, strict=True), hooks_too, fullgraph=True)
    assert_same(run(batch()), step(small(), batch()))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = run(batch(seed=1))
    assert ours[0].logits is None
    assert_same(ours, step(small(), batch(seed=1)))


def test_any_length():
    run = compiled(
        hf.enable(small("granite"), lazy=False, strict=True), fullgraph=True, dynamic=True
    )
    for _ in range(2):
        run(batch(length=9))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = run(batch(length=14))
    assert_same(ours, step(small("granite"), batch(length=14)))


def test_lora_on_the_head():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(small("llama"), config)
    stock = step(model, batch())
    ours = compiled(hf.enable(model, lazy=False, strict=True), fullgraph=True)(batch())
    assert ours[0].logits is None
    assert_same(ours, stock)


def test_a_head_that_changes_after_compiling_stays_fused():
    peft = pytest.importorskip("peft")
    model = hf.enable(small("llama"), lazy=False, strict=True)
    run = compiled(model, fullgraph=True)
    run(batch())
    model.lm_head = torch.nn.Linear(64, VOCAB, device=DEVICE)
    assert run(batch())[0].logits is None
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)
    ours = run(batch())
    assert ours[0].logits is None
    assert_same(ours, step(hf.disable(model), batch()))


def with_loss(loss):
    model = small("llama")
    stock = model.loss_function
    model.loss_function = lambda logits, **inputs: stock(loss(logits), **inputs)
    return model


def test_a_graph_break_between_the_head_and_the_loss():
    def interrupted(logits):
        logits = logits * 2
        torch._dynamo.graph_break()
        return logits.tanh()

    run = compiled(hf.enable(with_loss(interrupted), lazy=False, strict=True))
    for _ in range(2):
        run(batch())
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = run(batch())
    assert ours[0].logits is None
    assert_same(ours, step(with_loss(interrupted), batch()))


def test_an_unfused_model_compiles_and_warns_once():
    run = compiled(hf.enable(with_loss(torch.sin), lazy=False), fullgraph=True)
    with our_warnings() as warnings:
        run(batch())
        ours = run(batch())
    assert len(warnings) == 1
    assert_same(ours, step(with_loss(torch.sin), batch()))


def test_one_compiled_model_may_be_enabled_evaluated_and_disabled():
    model = small("llama")
    function = torch.compile(model, backend="eager", fullgraph=True)
    expected = function(**batch()).loss

    def has_logits():
        output = function(**batch())
        torch.testing.assert_close(output.loss, expected)
        return output.logits is not None

    hf.enable(function, lazy=False, strict=True)
    assert not has_logits()
    model.eval()
    assert has_logits()
    model.train()
    assert not has_logits()
    hf.disable(function)
    assert has_logits()


def test_compiled_calls_are_counted():
    model = hf.enable(small("llama"), lazy=False, strict=True)
    run = compiled(model, fullgraph=True)
    for _ in range(4):
        run(batch())
    assert hf.status(model) == hf.Status(4, 0, (), 24 * VOCAB * 4)
    model.lm_head.register_forward_hook(lambda *_: None, with_kwargs=True).remove()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_returns_lazy_logits(fullgraph):
    model, stock = hf.enable(small(), strict=True), small()
    function = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    for seed in range(2):
        step(model, batch(seed=seed), policy_step(function))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = step(model, batch(), policy_step(function))
    assert_same(ours, step(stock, batch(), policy_step(stock)))
    assert hf.status(model).fused == 3
    assert torch.is_tensor(function(**batch()).logits)


def test_a_whole_graph_takes_the_logits_of_an_eager_model():
    model, stock = hf.enable(small(), strict=True), small()

    def loss(logits, ids):
        return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).mean()

    def run(model, loss):
        model.zero_grad()
        inputs = batch()
        value = loss(model(**inputs).logits, inputs["input_ids"])
        value.backward()
        return value, [x.grad for x in model.parameters()]

    function = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        run(model, function)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(run(model, function), run(stock, loss))
