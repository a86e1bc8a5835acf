"""The policy losses in plain PyTorch."""

import torch

import reference


def formula(
    logits,
    tokens,
    advantages,
    *,
    mask=None,
    old_logprobs=None,
    ref_logprobs=None,
    token_weight=None,
    method="ppo",
    clip=(0.2, 0.2),
    kl_coef=0.0,
    entropy_coef=0.0,
    temperature=1.0,
    aggregate="token",
    normalizer=None,
    ignore_index=-100,
    dual_clip=None,
    unbiased_kl=False,
    sapo_tau=(1.0, 1.05),
    vespo_power=(2.0, 3.0),
    vespo_decay=(3.0, 2.0),
):
    """One sequence at a time, on its live tokens alone, as a surrogate to be maximised."""
    tokens = tokens.where(tokens != ignore_index, -100)
    stats = reference.token_stats(
        logits, tokens, stats=["entropy"], mask=mask, temperature=temperature
    )
    surrogates, divergences, changed = [], [], []
    for row, live in enumerate(reference.live_tokens(logits, tokens, mask)):
        if not live.any():
            continue
        logprob = stats["logprob"][row, live]
        advantage = advantages[row] if advantages.dim() == 1 else advantages[row, live]
        old = logprob.detach() if old_logprobs is None else old_logprobs[row, live].detach()
        ratio = (logprob - old).exp()
        if method == "gspo":
            ratio = ((logprob.sum() - old.sum()) / len(logprob)).exp().expand_as(logprob)
        clipped = ratio.clamp(1 - clip[0], 1 + clip[1])
        tau, power, decay = (
            logprob.new_tensor(pair)[(advantage <= 0).long()]
            for pair in (sapo_tau, vespo_power, vespo_decay)
        )
        if method == "reinforce":
            free = surrogate = advantage * logprob
        elif method == "sapo":
            free = surrogate = advantage * 4 / tau / (1 + (tau - tau * ratio).exp())
        elif method == "vespo":
            whole = ratio.prod().detach()
            free = surrogate = whole**power * (decay - decay * whole).exp() * advantage * logprob
        elif method == "cispo":
            free, surrogate = (x.detach() * advantage * logprob for x in (ratio, clipped))
        else:
            free = ratio * advantage
            surrogate = torch.minimum(free, clipped * advantage)
            if dual_clip is not None:
                surrogate = surrogate.maximum(dual_clip * advantage).where(advantage < 0, surrogate)
        changed.append(clipped != ratio if method == "cispo" else surrogate != free)
        if token_weight is not None:
            surrogate = surrogate * token_weight[row, live]
        ref = logprob if ref_logprobs is None else ref_logprobs[row, live].detach()
        gap = ref - logprob
        divergences.append((gap.exp() - gap - 1) * ((logprob - old).exp() if unbiased_kl else 1))
        if kl_coef:
            surrogate = surrogate - kl_coef * divergences[-1]
        if entropy_coef:
            surrogate = surrogate + entropy_coef * stats["entropy"][row, live]
        surrogates.append(surrogate)

    if aggregate == "sequence":
        surrogates = [surrogate.mean()[None] for surrogate in surrogates]
    terms = torch.cat(surrogates)
    return {
        "loss": -terms.sum() / (len(terms) if normalizer is None else normalizer),
        "logprobs": stats["logprob"].detach(),
        "entropy": stats["entropy"].detach(),
        "kl": torch.cat(divergences).mean().detach(),
        "clip_fraction": torch.cat(changed).to(terms.dtype).mean(),
    }
