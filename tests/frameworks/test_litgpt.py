import dataclasses

import pytest
import torch
import yaml
from litgpt import GPT, Config, lora
from litgpt.generate.base import generate
from litgpt.utils import chunked_cross_entropy

from frameworks import tiny
from frameworks.commands import STEPS, train
from frameworks.comparison import (
    CLASSES,
    LENGTH,
    ROWS,
    WIDTH,
    assert_fused,
    assert_same,
    backward,
    measure,
)
from frameworks.manual import block
from tokenloss import Head

SIZES = {"n_embd": WIDTH, "n_head": 1, "n_layer": 1, "padded_vocab_size": CLASSES}


def build(**settings):
    torch.manual_seed(0)
    model = GPT(Config(name="tiny", block_size=2 * LENGTH, vocab_size=CLASSES, **SIZES, **settings))
    torch.nn.init.normal_(model.lm_head.weight, std=0.5)
    return model


@pytest.mark.parametrize(("head_chunk", "loss_chunk"), [(0, 0), (0, 128), (128, 128)])
def test_its_own_loss(head_chunk, loss_chunk):
    model, (ids, labels) = build(final_logit_softcapping=5.0, lm_head_bias=True), tiny.batch()

    def step():
        logits = model(ids, lm_head_chunk_size=head_chunk)
        return backward(chunked_cross_entropy(logits, labels, chunk_size=loss_chunk))

    stock = measure(model, step)
    model.lm_head = Head.from_linear(model.lm_head, lazy=True)
    assert_fused(measure(model, step), stock)


def test_generation_gives_the_same_tokens():
    model, prompt = build(), tiny.batch()[0][0, :5]

    def tokens():
        torch.manual_seed(0)
        model.set_kv_cache(batch_size=1)
        return generate(model, prompt, 12, temperature=0.8)

    expected = tokens()
    model.lm_head = Head.from_linear(model.lm_head, lazy=True, strict=True)
    assert torch.equal(tokens(), expected)


def test_an_adapter_on_the_head():
    torch.manual_seed(0)
    model, (ids, labels) = lora.GPT(lora.Config(**SIZES, lora_r=2, lora_head=True)), tiny.batch()
    torch.nn.init.normal_(model.lm_head.lora_B)

    def step():
        return backward(chunked_cross_entropy(model(ids), labels))

    stock = measure(model, step)
    model.lm_head.linear = Head.from_linear(model.lm_head.linear, lazy=True)
    assert_same(measure(model, step), stock)


@pytest.mark.parametrize("name", ["finetune_full", "finetune_lora"])
def test_its_command_line(name, tmp_path):
    model, folder = build(), tmp_path / "model"
    tiny.tokenizer().save_pretrained(folder)
    torch.save(model.state_dict(), folder / "lit_model.pth")
    (folder / "model_config.yaml").write_text(yaml.dump(dataclasses.asdict(model.config)))
    tiny.write_examples(tmp_path / "data.jsonl", lambda x, y, *_: {"instruction": x, "output": y})
    (tmp_path / "fused.py").write_text(block("litgpt", "python"))
    optimizer = '{"class_path":"torch.optim.SGD","init_args":{"lr":0.01}}'
    arguments = f"""{name} {folder} --data JSON --data.json_path data.jsonl --data.num_workers 0
        --data.val_split_fraction 0.25 --train.max_steps {STEPS} --train.epochs 2
        --train.global_batch_size {ROWS} --train.micro_batch_size {ROWS} --train.lr_warmup_steps 1
        --precision 32-true --logger_name csv --optimizer {optimizer}""".split()
    stock = train(tmp_path, "litgpt", *arguments)
    assert_fused(train(tmp_path, "python", "fused.py", *arguments), stock)
