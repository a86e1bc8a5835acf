"""Checks on what `top_k` returns."""

import torch

import reference
from reference import check
from tokenloss import top_k


def verify(problem, k, autocast=None, **options):
    """The logprobs are the k largest, and each is that of its id. Ties may fall either way."""

    def largest(logits, **options):
        return top_k(logits, k, **options).logprobs

    def all_logprobs(logits, temperature=1.0):
        return reference.tempered(logits.detach(), temperature).log_softmax(-1)

    def formula(logits, **options):
        return all_logprobs(logits, **options).topk(k).values

    def of_the_ids(logits, **options):
        return all_logprobs(logits, **options).gather(-1, ids)

    ids = reference.run(top_k, problem, k, autocast=autocast, **options)["ids"]
    assert ids.dtype == torch.int64
    assert (ids.sort().values.diff() > 0).all()
    found = check(largest, formula, problem, autocast=autocast, **options)["value"]
    check(largest, of_the_ids, problem, autocast=autocast, **options)
    assert (found[..., :-1] >= found[..., 1:]).all()


def parts(cached):
    return cached.ids, cached.logprobs
