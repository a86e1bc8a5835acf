"""Two ranks on the CPU, each with a batch of its own."""

import itertools

import pytest

from ranks import launch


def test_every_layout_gives_the_stock_gradients():
    pytest.importorskip("peft")
    launch(compare_layouts, 2)


def compare_layouts():
    import peft
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    from hf.models import assert_same, batch, build, step
    from tokenloss import hf

    def run(layout, reshard, enable):
        model = inner = build(num_hidden_layers=1, tie_word_embeddings=layout.startswith("tied"))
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

    rank = torch.distributed.get_rank()
    for tied in (False, True):
        models = [build(num_hidden_layers=1, tie_word_embeddings=tied) for _ in range(2)]
        hf.enable(models[0], strict=True)
        replicas = [torch.nn.parallel.DistributedDataParallel(model) for model in models]
        assert_same(*(step(replica, batch(seed=rank)) for replica in replicas))

    layouts = ["root", "head apart", "head with norm", "tied", "tied apart"]
    for case in itertools.product([*layouts, "lora apart", "lora base apart"], [False, True]):
        print(case)
        ours = run(*case, lambda model: hf.enable(model, strict=True))
        assert ours[0].logits is None
        assert_same(ours, run(*case, lambda model: model))

    def untouched_by_verify(model):
        step(model, batch())
        before = step(model, batch())[1]
        copies = {name: gradient.clone() for name, gradient in before.items()}
        with torch.no_grad():
            model(**batch())  # leaves FSDP's root gathered
        assert 0 < hf.verify(model, batch(seed=3)).grad_error < 1e-5
        for name, parameter in model.named_parameters():
            assert (parameter.grad - copies[name]).abs().max() == 0

    ddp = torch.nn.parallel.DistributedDataParallel
    untouched_by_verify(ddp(build(num_hidden_layers=1), gradient_as_bucket_view=True))
    untouched_by_verify(fully_shard(build(num_hidden_layers=1)))
    with pytest.raises(TypeError, match="group would"):
        hf.enable(build(), group=torch.distributed.group.WORLD)

    split = {"lm_head": ColwiseParallel(output_layouts=Replicate())}
    model = parallelize_module(build(vocab_size=132), init_device_mesh("cpu", (2,)), split)
    report = hf.verify(model, batch())
    assert "split over devices" in report.reason
    assert report.grad_error < 1e-6
