"""The losses at the end of a language model, fused with its output head."""

from tokenloss import compat
from tokenloss.head import Head
from tokenloss.logits import Logits, dense, linear
from tokenloss.losses.cross_entropy import CrossEntropyLoss, cross_entropy, linear_cross_entropy
from tokenloss.losses.statistics import TokenStats, logprobs, token_stats

__all__ = [
    "CrossEntropyLoss",
    "Head",
    "Logits",
    "TokenStats",
    "compat",
    "cross_entropy",
    "dense",
    "linear",
    "linear_cross_entropy",
    "logprobs",
    "token_stats",
]
