"""Runs the `python` blocks of the manual's pages, with tiny models in place of the named ones."""

import contextlib
import itertools
import re
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", Path(page).read_text("utf-8"), re.M | re.S)


def run(page, **names):
    for block in examples(page):
        exec(block, names)
    return names


@contextlib.contextmanager
def tiny_models():
    """`from_pretrained` downloads nothing. Each model is a little different from the last."""
    import transformers

    seeds = itertools.count(2)

    def model(name, dtype):
        config = transformers.LlamaConfig(
            vocab_size=384,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            pad_token_id=0,
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            made = transformers.LlamaForCausalLM(config).to(dtype).eval()
            weight = torch.nn.init.normal_(made.lm_head.weight, std=0.25)
            torch.manual_seed(next(seeds))
            weight.data += 0.05 * torch.randn_like(weight)
        return made

    def tokenizer(name, **options):
        return transformers.ByT5Tokenizer(**options)

    with (
        mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", model),
        mock.patch.object(transformers.AutoTokenizer, "from_pretrained", tokenizer),
    ):
        yield
