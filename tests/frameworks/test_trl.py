"""TRL's experimental trainers. tests/hf/test_trl.py has the others."""

import itertools
import string

import datasets
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TrainerCallback
from trl.experimental import gkd, gold

from frameworks import tiny
from frameworks.comparison import CLASSES, LENGTH, ROWS, assert_fused, measure, whole
from frameworks.manual import block
from tokenloss import Head
from tokenloss.hf import trl_gold

STEPS, TOKENS = 2, LENGTH // 2  # Sorting is slow, so the answers are short.


def byte_tokenizer(size, seed):
    """It knows every byte, and a random choice of pairs and triples of letters."""
    alphabet, letters = sorted(pre_tokenizers.ByteLevel.alphabet()), string.ascii_lowercase
    generator = torch.Generator().manual_seed(seed)

    def some(pairs, count):
        return [pairs[at] for at in torch.randperm(len(pairs), generator=generator)[:count]]

    merges = some(list(itertools.product(letters, letters)), 400)
    triples = list(itertools.product(map("".join, merges), letters))
    merges += some(triples, size - len(tiny.SPECIAL) - len(alphabet) - len(merges))
    words = [*tiny.SPECIAL.values(), *alphabet, *map("".join, merges)]
    inner = Tokenizer(models.BPE({x: at for at, x in enumerate(words)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=tiny.CHAT, **tiny.SPECIAL)


def conversations():
    generator = torch.Generator().manual_seed(0)

    def turn(role, length):
        ids = torch.randint(26, (length,), generator=generator)
        return {"role": role, "content": "".join(string.ascii_lowercase[x] for x in ids)}

    rows = [[turn("user", 5 + at), turn("assistant", 2 * TOKENS + at)] for at in range(16)]
    return datasets.Dataset.from_dict({"messages": rows})


def train(kind, config, folder, fuses, teacher_classes=CLASSES, **options):
    """Each step's loss, the last step's gradients and the peak memory."""
    student, teacher = tiny.model(), tiny.model(seed=1, vocab_size=teacher_classes)
    if teacher_classes != CLASSES:
        # The gradient of a sorted distance jumps at each tie. In float32, rounding decides some.
        student, teacher = student.double(), teacher.double()
        byte_tokenizer(teacher_classes, seed=1).save_pretrained(folder)
        options["teacher_tokenizer_name_or_path"] = str(folder)
    if fuses:
        exec(block("TRL's GKD and GOLD", "python"), {"student": student, "teacher": teacher})
    options |= {"max_steps": STEPS, "per_device_train_batch_size": ROWS, "logging_steps": 1}
    options |= {"optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "bf16": False}
    options |= {"save_strategy": "no", "report_to": "none", "use_cpu": True, "disable_tqdm": True}
    gradients = {}

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.update({x: whole(y.grad) for x, y in student.named_parameters()})

    trainer = kind(
        student,
        teacher,
        args=config(str(folder), **{"lmbda": 0.0} | options),
        train_dataset=conversations(),
        processing_class=byte_tokenizer(CLASSES, seed=0),
        callbacks=[Record()],
    )

    def step():
        trainer.train()
        return [torch.tensor(x["loss"]) for x in trainer.state.log_history[:STEPS]]

    return measure(student, step)._replace(gradients=gradients)


def check(*arguments, **options):
    fused, stock = (train(*arguments, fuses, **options) for fuses in (True, False))
    assert_fused(fused, stock, logits_bytes=ROWS * TOKENS * CLASSES * 4)


GKD = {
    "forward KL": {"beta": 0.0},
    "JSD": {},
    "reverse KL of its own samples": {"beta": 1.0, "lmbda": 1.0, "max_new_tokens": TOKENS},
}


@pytest.mark.parametrize("name", GKD)
def test_gkd(name, tmp_path):
    check(gkd.GKDTrainer, gkd.GKDConfig, tmp_path, **GKD[name])


ACROSS = {"use_uld_loss": True, "teacher_classes": CLASSES + 500}
GOLD = {
    "one tokenizer": {},
    "by position": ACROSS | {"use_extended_uld": False, "uld_crossentropy_weight": 0.1},
    "merged": ACROSS,
    "merged by the chain rule": ACROSS | {"uld_token_merge_strategy": "bayesian"},
    "its own samples": ACROSS | {"lmbda": 1.0, "max_completion_length": TOKENS},
    "hybrid": ACROSS | {"uld_use_hybrid_loss": True},
}


@pytest.mark.parametrize("name", GOLD)
def test_gold(name, tmp_path):
    check(gold.GOLDTrainer, gold.GOLDConfig, tmp_path, **GOLD[name])


def test_another_way_of_merging_is_not_taken_for_golds(monkeypatch):
    def averaged(loss, probs, groups, token_ids):
        return torch.stack([probs[group].mean(0) for group in groups])

    loss, method = gold.gold_trainer.ULDLoss, "_merge_probabilities_with_alignment_groups"
    monkeypatch.setattr(loss, method, averaged)
    trl_gold.patch_if_imported()
    head, hidden, groups = Head(4, 300, lazy=True), torch.randn(4, 4), [[0, 1, 2], [3]]
    with pytest.warns(UserWarning, match="a new way of merging tokens"):
        found = getattr(loss, method)(None, head(hidden).softmax(-1), groups, [5] * 4)
    probs = (hidden @ head.weight.T).softmax(-1)
    torch.testing.assert_close(found, averaged(None, probs, groups, None))
