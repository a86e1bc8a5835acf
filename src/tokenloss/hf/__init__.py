"""The fused losses for Hugging Face models and trainers, with no code for any one architecture."""

from tokenloss.hf.hooks import disable, enable
from tokenloss.hf.trl_kernels import enable_trl
from tokenloss.hf.verification import Report, verify

__all__ = ["Report", "disable", "enable", "enable_trl", "verify"]
