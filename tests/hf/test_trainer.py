"""Real `Trainer` runs, compared by how they move the weights."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

from hf.models import DEVICE, batch, build, moved, movement_error, our_warnings
from lazy import idioms
from ranks import launch
from tokenloss import hf


@pytest.fixture(autouse=True)
def own_environment():
    """transformers 4.57 keeps `bf16=True` in an environment variable, which later runs read."""
    with mock.patch.dict(os.environ):
        yield


def rows(shift_labels=False):
    """Examples whose counts of live tokens run from 2 to 23."""
    inputs = {name: values.cpu() for name, values in batch(rows=8, length=24).items()}
    if shift_labels:  # Two ahead, so that they differ from what `labels` would give.
        inputs["shift_labels"] = F.pad(inputs["labels"][:, 2:], (0, 2), value=-100)
    return [{name: values[row] for name, values in inputs.items()} for row in range(8)]


def trainer(model, folder, data=None, kind=transformers.Trainer, **options):
    functions = {name: options.pop(name) for name in list(options) if callable(options[name])}
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",  # Adam and clipping would both hide a wrong scale.
        max_grad_norm=0,
        learning_rate=0.1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        use_cpu=DEVICE == "cpu",
        **options,
    )
    data = data or rows()
    return kind(model, arguments, train_dataset=data, eval_dataset=data, **functions)


def train(model, folder, **options):
    """The mean loss, how the weights moved, and whether any step had logits."""
    had_logits = []
    model.register_forward_hook(lambda *x: had_logits.append(x[2].logits is not None))
    with moved(model) as movement:
        loss = trainer(model, folder, **options).train().training_loss
    return loss, movement, any(had_logits)


CHECKPOINTING = {"gradient_checkpointing": True}
REENTRANT = CHECKPOINTING | {"gradient_checkpointing_kwargs": {"use_reentrant": True}}


@pytest.mark.parametrize(
    ("kind", "tied", "options"),
    [
        pytest.param("llama", False, {}, id="uneven masks"),
        pytest.param("gemma2", True, {}, id="tied weights"),
        pytest.param("mixtral", False, {}, id="auxiliary loss"),
        pytest.param("llama", True, CHECKPOINTING, id="checkpointing"),
        pytest.param("llama", True, REENTRANT, id="reentrant checkpointing"),
        pytest.param("llama", False, {"data": rows(shift_labels=True)}, id="shift_labels"),
    ],
)
def test_training_moves_the_weights_as_stock_does(kind, tied, options, tmp_path):
    stock_loss, stock, _ = train(build(kind, tie_word_embeddings=tied), tmp_path, **options)
    model = hf.enable(build(kind, tie_word_embeddings=tied), lazy=False, strict=True)
    loss, ours, had_logits = train(model, tmp_path, **options)
    assert not had_logits
    assert loss == pytest.approx(stock_loss, rel=1e-5)
    assert movement_error(ours, stock) < 1e-4


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bfloat16_is_as_close_to_float32_as_stock_is(weights, tmp_path):
    def model(dtype):
        return build(tie_word_embeddings=True).bfloat16().to(dtype)

    exact_loss, exact, _ = train(model(torch.float32), tmp_path)
    _, stock, _ = train(model(weights), tmp_path, bf16=True)
    loss, ours, had_logits = train(
        hf.enable(model(weights), lazy=False, strict=True), tmp_path, bf16=True
    )
    assert not had_logits
    assert loss == pytest.approx(exact_loss, rel=torch.finfo(torch.bfloat16).eps)
    assert 1e-4 < movement_error(ours, exact) < 1.5 * movement_error(stock, exact)


@pytest.mark.parametrize("lazy", [False, True])
def test_compute_metrics_gets_the_logits(lazy, tmp_path):
    def metrics(result):
        return {"spread": float(result.predictions.std())}

    with our_warnings() as warnings:
        stock, ours = (
            trainer(model, tmp_path, compute_metrics=metrics).evaluate()
            for model in (build(), hf.enable(build(), lazy=lazy))
        )
    assert len(warnings) == lazy
    assert ours["eval_spread"] == stock["eval_spread"]
    assert ours["eval_loss"] == pytest.approx(stock["eval_loss"], rel=1e-6 * lazy, abs=0)


def test_training_and_evaluation_are_fused_by_default(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2}
    model = hf.enable(build(), strict=True)
    (stock_loss, stock, _), (loss, ours, _) = (
        train(x, tmp_path, **options) for x in (build(), model)
    )
    assert hf.status(model).fused >= 6 + 4
    assert hf.status(model).unfused == 0
    assert loss == pytest.approx(stock_loss, rel=1e-5)
    assert movement_error(ours, stock) < 1e-4


def test_loss_only_evaluation(tmp_path):
    ours = trainer(
        hf.enable(build(), lazy=False, eval_logits=False, strict=True), tmp_path
    ).evaluate()
    assert ours["eval_loss"] == pytest.approx(trainer(build(), tmp_path).evaluate()["eval_loss"])


def weighted_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].float(), labels[:, 1:]
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (losses * torch.linspace(0, 2, losses.shape[1]).to(losses)).sum() / num_items_in_batch


class EntropyTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        return loss - 0.1 * idioms.entropy(outputs.logits).mean()


READERS = {
    "label smoothing": {"label_smoothing_factor": 0.1},
    "compute_loss_func": {"compute_loss_func": weighted_loss},
    "subclass": {"kind": EntropyTrainer},
}


def trains_from_lazy_logits(name, folder):
    model = hf.enable(build("gemma2"), strict=True)
    (stock_loss, stock, _), (loss, ours, _) = (
        train(x, folder, **READERS[name]) for x in (build("gemma2"), model)
    )
    assert (hf.status(model).fused, hf.status(model).unfused) == (6, 0)
    assert loss == pytest.approx(stock_loss, rel=1e-5)
    assert movement_error(ours, stock) < 1e-4


def evaluates_from_lazy_logits(folder):
    """Each batch has a length of its own, so that two ranks have to pad their logits."""
    data = [{x: y[: 24 - at // 2] for x, y in row.items()} for at, row in enumerate(rows())]

    def results(model):
        evaluator = trainer(
            model,
            folder,
            data,
            compute_metrics=lambda x: {"total": int(x.predictions.sum())},
            preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        )
        metrics = evaluator.evaluate()
        return metrics["eval_loss"], metrics["eval_total"], evaluator.predict(data).predictions

    # A lower cap would make several classes equal in float32, and leave the argmax to rounding.
    stock, model = (build("gemma2", final_logit_softcapping=3.0) for _ in range(2))
    hf.enable(model, strict=True)
    torch.testing.assert_close(results(model), results(stock), rtol=1e-5, atol=0)
    assert hf.status(model).unfused == 0


@pytest.mark.parametrize("name", READERS)
def test_a_loss_from_lazy_logits(name, tmp_path):
    trains_from_lazy_logits(name, tmp_path)


def test_metrics_from_lazy_logits(tmp_path):
    evaluates_from_lazy_logits(tmp_path)


def on_two_ranks(folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    for name in READERS:
        trains_from_lazy_logits(name, folder)
    evaluates_from_lazy_logits(folder)
    assert transformers.TrainingArguments(folder, use_cpu=True).world_size == 2


def test_lazy_logits_on_two_ranks(tmp_path):
    launch(on_two_ranks, 2, str(tmp_path))


def test_label_smoothing_without_lazy_logits_gets_one_warning(tmp_path):
    with our_warnings() as warnings:
        train(hf.enable(build(), lazy=False, strict=True), tmp_path, label_smoothing_factor=0.1)
    assert ["lazy=True" in text for text in warnings] == [True]
