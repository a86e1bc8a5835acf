import contextlib

import pytest
import torch

from hf.models import assert_same, batch, build, errors, our_warnings, policy_step, step
from tokenloss import hf

peft = pytest.importorskip("peft")

ON_HEAD = {"target_modules": ["q_proj", "lm_head"]}
ADAPTERS = {
    "frozen head": {"target_modules": ["q_proj"]},
    "on the head": ON_HEAD,
    "on the head, with dropout and bias": ON_HEAD | {"lora_dropout": 0.3, "lora_bias": True},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


def config(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=12, **options)


def untrained(model):
    """Moves the trainable weights, so that no adapter is 0 and no copy equals its original."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.train()


def wrap(model, **options):
    torch.manual_seed(0)
    return untrained(peft.get_peft_model(model, config(**options)))


def base():
    return build("gemma2", tie_word_embeddings=False, final_logit_softcapping=2.0)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name, order):
    if order == "before":
        model = wrap(hf.enable(base(), lazy=False, strict=True), **ADAPTERS[name])
    else:
        model = hf.enable(wrap(base(), **ADAPTERS[name]), lazy=False, strict=True)
    ours = step(model, batch())
    assert ours[0].logits is None
    assert any("lm_head" in x for x in ours[1]) == (name != "frozen head")
    stock = step(hf.disable(model), batch())
    assert stock[0].logits is not None
    assert_same(ours, stock)


def test_a_frozen_head_costs_two_matmuls():
    from torch.utils.flop_counter import FlopCounterMode

    def operations(vocab_size):
        model = wrap(build(vocab_size=vocab_size), **ADAPTERS["frozen head"])
        with FlopCounterMode(display=False) as counter:
            step(hf.enable(model, lazy=False, backend="torch", skip_masked=False), batch())
        return counter.get_total_flops()

    assert operations(512) - operations(256) == 2 * (2 * 24 * 64 * 256)


def test_two_adapters_at_once():
    model = wrap(base(), **ON_HEAD)
    model.add_adapter("second", config(use_rslora=True, **ON_HEAD))
    model.base_model.set_adapter(["default", "second"])
    stock = step(untrained(model), batch())
    assert_same(step(hf.enable(model, lazy=False, strict=True), batch()), stock)


@pytest.mark.parametrize(
    ("name", "merged", "disabled"),
    [
        ("on the head", False, True),
        ("on the head", True, False),
        ("on the head", True, True),
        ("saved head", False, True),
    ],
)
def test_disabled_and_merged_adapters(name, merged, disabled):
    losses = []
    for model in base(), hf.enable(base(), lazy=False, strict=True):
        model = wrap(model, **ADAPTERS[name])
        if merged:
            model.merge_adapter()
        with model.disable_adapter() if disabled else contextlib.nullcontext():
            losses.append(model(**batch()).loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)
    assert (losses[1] == pytest.approx(base()(**batch()).loss.item(), rel=1e-5)) == disabled


def test_it_stays_enabled_when_unloaded():
    model = hf.enable(wrap(base(), **ON_HEAD), lazy=False, strict=True)
    expected = model(**batch()).loss.item()
    output = model.merge_and_unload()(**batch())
    assert output.logits is None
    assert output.loss.item() == pytest.approx(expected, rel=1e-6)


def test_float32_adapters_on_a_bfloat16_head():
    exact = step(wrap(base().bfloat16().float(), **ON_HEAD), batch())
    model = wrap(base().bfloat16(), **ON_HEAD)
    model.load_state_dict(wrap(base(), **ON_HEAD).state_dict())
    stock = errors(step(model, batch()), exact)
    ours = errors(step(hf.enable(model, lazy=False, strict=True), batch()), exact)
    assert ours[1] < 1.5 * stock[1]


def test_prompt_tuning():
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(base(), prompts)
    stock = step(model, batch())
    assert_same(step(hf.enable(model, lazy=False, strict=True), batch()), stock)


def test_dora_on_the_head_runs_unfused_and_says_so():
    model = wrap(base(), use_dora=True, **ON_HEAD)
    stock = step(model, batch())
    with our_warnings() as warnings:
        assert_same(step(hf.enable(model, lazy=False), batch()), stock)
    assert len(warnings) == 1
    assert "Dora" in warnings[0]


def test_a_batch_of_mixed_adapters_is_fused():
    model, inputs = wrap(base(), **ON_HEAD).eval(), batch()
    inputs["adapter_names"] = ["default", "__base__"]
    expected = model(**inputs).loss
    with our_warnings() as warnings:
        torch.testing.assert_close(
            hf.enable(model, lazy=False, eval_logits=False)(**inputs).loss, expected
        )
    assert not warnings


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("name", ADAPTERS)
def test_lazy_logits_carry_the_adapters(name):
    model = wrap(base(), **ADAPTERS[name])
    stock = step(model, batch(), policy_step(model))
    hf.enable(model, strict=True)
    assert_same(step(model, batch(), policy_step(model)), stock)
    model.generate(input_ids=batch()["input_ids"], max_new_tokens=1)
    assert (hf.status(model).fused, hf.status(model).reasons) == (1, ("generate()",))


def test_adalora_which_calls_forward_directly():
    adapter = peft.AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], total_step=9)
    model = untrained(peft.get_peft_model(base(), adapter))
    stock = step(model, batch())
    ours = step(hf.enable(model, lazy=False, strict=True), batch())
    assert ours[0].logits is None
    assert_same(ours, stock)


@pytest.mark.skipif(not hasattr(peft.LoraConfig, "ensure_weight_tying"), reason="an older PEFT")
def test_a_saved_embedding_that_stays_tied_to_the_head():
    options = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    model = wrap(build(tie_word_embeddings=True), target_modules=["q_proj"], **options)
    stock = step(model, batch())
    ours = step(hf.enable(model, lazy=False, strict=True), batch())
    assert ours[0].logits is None
    assert_same(ours, stock)
