"""By default, every call of an enabled model returns lazy logits."""

import copy
import pickle
from types import SimpleNamespace

import accelerate
import pytest
import torch
import transformers

import tokenloss
from hf.models import (
    DEVICE,
    assert_same,
    batch,
    build,
    example,
    our_warnings,
    policy_step,
    step,
    tokenizer,
)
from lazy import idioms
from tokenloss import hf


def lazy(*kind, **options):
    return hf.enable(build(*kind, **options), strict=True)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_call_is_lazy(mode, labels, training):
    inputs = batch() if labels else {"input_ids": batch()["input_ids"]}
    with mode():
        ours, stock = (x.train(training)(**inputs) for x in (lazy("gemma2"), build("gemma2")))
        assert isinstance(ours.logits, tokenloss.Logits)
        assert ours.logits.requires_grad == stock.logits.requires_grad
        found, argmax = idioms.policy_step(ours.logits, inputs["input_ids"])
        expected, _ = idioms.policy_step(stock.logits, inputs["input_ids"])
    torch.testing.assert_close((ours.loss, found), (stock.loss, expected))
    # The softcap leaves several classes equal in float32, and any of those is the argmax.
    logits = stock.logits.detach()[:, :-1]
    chosen = logits.gather(-1, argmax[..., None])[..., 0]
    torch.testing.assert_close(chosen, logits.amax(-1), rtol=2 * torch.finfo().eps, atol=0)


def test_both_backends(place):
    model, stock = hf.enable(build(), strict=True, backend=place.backend), build()
    inputs = batch(length=4)
    assert_same(*(step(x, inputs, policy_step(x)) for x in (model, stock)))


def test_the_models_loss_and_a_loss_from_its_logits_add_up():
    def both(model):
        def run(**inputs):
            output = model(**inputs)
            return SimpleNamespace(loss=output.loss + idioms.entropy(output.logits).mean())

        return step(model, batch(), run)

    assert_same(both(lazy()), both(build()))


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_generate_gives_the_same_tokens(options):
    def tokens(model):
        torch.manual_seed(0)
        return model.eval().generate(batch()["input_ids"], max_new_tokens=4, **options)

    model = lazy("gemma2")
    assert torch.equal(tokens(model), tokens(build("gemma2")))
    assert hf.status(model).reasons == ("generate()",)
    assert isinstance(model(**batch()).logits, tokenloss.Logits)


def test_distillation_between_two_models():
    def loss(student, teacher):
        def run(input_ids, **_):
            with torch.no_grad():
                wanted = teacher(input_ids).logits
            return SimpleNamespace(loss=tokenloss.kl_divergence(student(input_ids).logits, wanted))

        return step(student, batch(), run)

    assert_same(loss(lazy("gemma2"), lazy("cohere")), loss(build("gemma2"), build("cohere")))


def test_autocast_and_checkpointing():
    def results(model, dtype):
        model.gradient_checkpointing_enable()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = model(**batch(), use_cache=False).logits
        assert logits.dtype == dtype
        idioms.policy_step(logits, batch()["input_ids"])[0].mean().backward()
        return model.lm_head.weight.grad

    exact = results(build(), torch.float32)
    ours, stock = ((results(x, torch.bfloat16) - exact).norm() for x in (lazy(), build()))
    assert 0 < ours < 1.5 * stock


def test_an_offloaded_head():
    model, ids = accelerate.cpu_offload(lazy(), torch.device(DEVICE)), batch()["input_ids"]
    with torch.no_grad():
        found, expected = (idioms.logprobs(x(ids).logits, ids) for x in (model, build()))
    assert model.lm_head.weight.is_meta
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("task", ["text-generation", "fill-mask"])
def test_a_pipeline_gives_the_same_answers(task):
    def answers(prepare):
        if task == "fill-mask":
            model, text, options = example("bert+masked")[0], "w5 <mask> w7", {}
        else:
            model, text, options = build(), "w5 w7", {"max_new_tokens": 3, "do_sample": False}
        pipeline = transformers.pipeline(
            task, prepare(model).eval(), tokenizer=tokenizer(mask_token="<mask>"), device=DEVICE
        )
        return pipeline(text, **options)

    with our_warnings() as warnings:
        ours = answers(hf.enable)
    assert not warnings
    stock = answers(lambda model: model)
    scores = ([answer.pop("score", 0) for answer in each] for each in (ours, stock))
    assert next(scores) == pytest.approx(next(scores), rel=1e-5)
    assert ours == stock


def test_a_head_that_cannot_be_lazy_gives_real_logits_and_says_why():
    model = hf.enable(build())
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with our_warnings() as warnings:
        assert type(model(**batch()).logits) is torch.Tensor
    assert ["not a plain nn.Linear" in text for text in warnings] == [True]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_lazy_and_disable_leaves_no_trace(clone):
    twin = clone(lazy())
    assert isinstance(twin(**batch()).logits, tokenloss.Logits)
    twin.generate(batch()["input_ids"], max_new_tokens=1)
    assert set(vars(hf.disable(twin))) == set(vars(build()))
    assert b"tokenloss" not in pickle.dumps(twin)
