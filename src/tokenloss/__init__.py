"""The losses at the end of a language model, fused with its output head."""

from tokenloss import compat, hf, operations  # noqa: F401 (it registers the lazy operations)
from tokenloss.head import Head
from tokenloss.logits import Logits, dense, linear
from tokenloss.losses.cross_entropy import CrossEntropyLoss, cross_entropy, linear_cross_entropy
from tokenloss.losses.distillation import distillation_loss
from tokenloss.losses.divergence import (
    js_divergence,
    kl_divergence,
    soft_cross_entropy,
    total_variation,
)
from tokenloss.losses.objective import token_loss
from tokenloss.losses.policy import PolicyOutput, group_advantages, policy_loss
from tokenloss.losses.reinforce import Reinforce
from tokenloss.losses.sampling import sample
from tokenloss.losses.statistics import TokenStats, logprobs, token_stats
from tokenloss.losses.top_k import TopK, top_k

# Pickles name these classes here, so the modules that define them may move.
Head.__module__ = CrossEntropyLoss.__module__ = __name__

__version__ = "0.3.0"

__all__ = [
    "CrossEntropyLoss",
    "Head",
    "Logits",
    "PolicyOutput",
    "Reinforce",
    "TokenStats",
    "TopK",
    "compat",
    "cross_entropy",
    "dense",
    "distillation_loss",
    "group_advantages",
    "hf",
    "js_divergence",
    "kl_divergence",
    "linear",
    "linear_cross_entropy",
    "logprobs",
    "policy_loss",
    "sample",
    "soft_cross_entropy",
    "token_loss",
    "token_stats",
    "top_k",
    "total_variation",
]
