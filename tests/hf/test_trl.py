import itertools
from unittest import mock

import pytest
import torch
import transformers

import tokenloss
from hf.models import DEVICE, VOCAB, build, moved, movement_error
from tokenloss import hf

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
utils = pytest.importorskip("trl.trainer.utils")
distillation = pytest.importorskip("trl.trainer.distillation_trainer")

OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.fixture(autouse=True)
def _stock_trl_afterwards(monkeypatch):
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", utils._ChunkedLogProbFunction)
    stock = distillation.ChunkedDivergenceFunction
    monkeypatch.setattr(distillation, "ChunkedDivergenceFunction", stock)


def head(width, tokens=6):
    shapes = (tokens, width), (VOCAB, width), (VOCAB,)
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def assert_serves(function, leaves, *arguments):
    """Our function gives the outputs of TRL's, and its gradients under random upstream ones."""
    results = []
    for _ in "stock", "ours":
        torch.manual_seed(1)
        outputs = function().apply(*leaves, *arguments)
        tracked = [x for x in outputs if x is not None and x.requires_grad]
        gradients = torch.autograd.grad(tracked, leaves, [torch.randn_like(x) for x in tracked])
        results.append((outputs, gradients))
        hf.enable_trl()
    assert function().__module__.startswith("tokenloss")
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("outputs", [("log_probs",), OUTPUTS])
@pytest.mark.parametrize(("support", "score"), list(itertools.product([False, True], repeat=2)))
def test_logprobs_and_statistics(outputs, support, score):
    torch.manual_seed(0)
    hidden, weight, bias = leaves = head(8)
    targets = torch.tensor([5, 9, 0, 7, 7, 0], device=DEVICE)
    targets[-1] = (hidden[-1] @ weight.T + bias).argmax()
    # Full, padded, all repeats (TRL's masked rows), repeated, the target alone, the likeliest.
    ids = [[1, 5, 2, 130], [9, 4, -1, -1], [0, 0, 0, 0], [3, 7, 3, 8], [7, -1, -1, -1]]
    ids = torch.tensor([*ids, [targets[-1], 1, 2, -1]], device=DEVICE)
    extra = ids if support else None, ids[:, :3] if score else None
    settings = targets, 0.7, 64, 5.0, 0.5, outputs, *extra
    assert_serves(lambda: utils._ChunkedLogProbFunction, leaves, *settings)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_divergence(beta):
    torch.manual_seed(0)
    settings = *head(12), beta, 1.5, 0.5, 5.0, 0.8, None
    assert_serves(lambda: distillation.ChunkedDivergenceFunction, head(8), *settings)


def test_no_live_token():
    hf.enable_trl()
    leaves, targets = head(8, tokens=0), torch.zeros(0, dtype=torch.long, device=DEVICE)
    logprobs = utils._ChunkedLogProbFunction.apply(*leaves, targets, 1.0, 64)[0]
    assert not torch.autograd.grad(logprobs.sum(), leaves[1])[0].any()


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<bos>", "<eos>", *(f"w{index}" for index in range(3, VOCAB))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>"
    )


def texts(*columns):
    def text(row, column):
        return "".join(f" w{3 + (7 * row + 31 * column + 11 * i) % 120}" for i in range(2 + row))

    table = {name: [text(row, column) for row in range(8)] for column, name in enumerate(columns)}
    return datasets.Dataset.from_dict(table)


def model(**overrides):
    return build("gemma2", final_logit_softcapping=2.0, **overrides)


def sft(options):
    config = trl.SFTConfig(**options)
    return trl.SFTTrainer(
        model(), config, train_dataset=texts("prompt", "completion"), processing_class=tokenizer()
    )


def dpo(options):
    data, config = texts("prompt", "chosen", "rejected"), trl.DPOConfig(**options)
    return trl.DPOTrainer(
        model(), model(), args=config, train_dataset=data, processing_class=tokenizer()
    )


def grpo(options):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    config = trl.GRPOConfig(num_generations=2, max_completion_length=6, temperature=0.8, **options)
    return trl.GRPOTrainer(
        model(), reward, args=config, train_dataset=texts("prompt"), processing_class=tokenizer()
    )


def distill(options):
    config = trl.DistillationConfig(max_completion_length=6, beta=0.3, **options)
    return trl.DistillationTrainer(
        model(),
        teacher_model=build(hidden_size=32),
        args=config,
        train_dataset=texts("prompt"),
        processing_class=tokenizer(),
    )


@pytest.mark.parametrize("make", [sft, dpo, grpo, distill])
def test_trainers_make_the_same_updates(make, tmp_path, monkeypatch):
    options = {
        "output_dir": tmp_path,
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "max_grad_norm": 0,
        "learning_rate": 0.1,
        "logging_steps": 1,
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
    }

    def run():
        trainer = make(options)
        with moved(trainer.model) as movement:
            trainer.train()
        return movement, {x: y for x, y in trainer.state.log_history[1].items() if "time" not in x}

    calls, linear = [], tokenloss.linear
    monkeypatch.setattr(
        hf.trl_kernels, "linear", lambda *x, **y: calls.append(1) or linear(*x, **y)
    )
    stock, stock_log = run()
    assert not calls
    hf.enable_trl()
    ours, log = run()
    assert calls
    assert movement_error(ours, stock) < 1e-4
    assert log == pytest.approx(stock_log, rel=1e-3, abs=1e-5)


def test_a_missing_dependency_is_not_blamed_on_the_version():
    missing = ModuleNotFoundError("No module named 'datasets'", name="datasets")
    with (
        mock.patch("importlib.import_module", side_effect=missing),
        pytest.raises(ModuleNotFoundError, match="datasets"),
    ):
        hf.enable_trl()


@pytest.mark.parametrize("change", ["arguments", "missing"])
def test_another_interface_is_refused_and_nothing_is_patched(change, monkeypatch):
    stock = utils._ChunkedLogProbFunction
    if change == "missing":
        monkeypatch.delattr(distillation, "ChunkedDivergenceFunction")
    else:
        monkeypatch.setattr(distillation.ChunkedDivergenceFunction, "forward", lambda ctx, x: x)
    with pytest.raises(RuntimeError, match=r"tested with: 1\.20\.0"):
        hf.enable_trl()
    assert utils._ChunkedLogProbFunction is stock
