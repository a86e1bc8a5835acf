"""Two ranks on the CPU, each with a batch of its own."""

import itertools
import os
import subprocess
import sys

import pytest


def test_every_layout_gives_the_stock_gradients(tmp_path):
    pytest.importorskip("peft")
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, rank], env=os.environ | paths) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def compare_layouts(store, rank):
    import peft
    import torch
    from torch.distributed.fsdp import fully_shard

    from hf.models import assert_same, batch, build, step
    from tokenloss import hf

    def run(layout, reshard, enable):
        model = inner = build("gemma2", tie_word_embeddings=layout.startswith("tied"))
        if layout.startswith("lora"):
            config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        head, embedding = inner.lm_head, inner.model.embed_tokens
        units = {
            "head apart": [head],
            "head with norm": [[inner.model.norm, head]],
            "tied apart": [[embedding, head]],
            "lora apart": [head],
            "lora base apart": [getattr(head, "base_layer", None)],
        }
        for unit in (*inner.model.layers, *units.get(layout, ()), model):
            fully_shard(unit, reshard_after_forward=reshard)
        enable(model)
        step(model, batch(seed=2))
        output, gradients = step(model, batch(seed=rank))
        return output, {name: gradient.full_tensor() for name, gradient in gradients.items()}

    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    layouts = ["root", "head apart", "head with norm", "tied", "tied apart"]
    for case in itertools.product([*layouts, "lora apart", "lora base apart"], [False, True]):
        print(case)
        ours = run(*case, lambda model: hf.enable(model, strict=True))
        assert ours[0].logits is None
        assert_same(ours, run(*case, lambda model: model))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    compare_layouts(sys.argv[1], int(sys.argv[2]))
