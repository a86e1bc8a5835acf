"""The fused losses for Hugging Face models and trainers, with no code for any one architecture."""

from tokenloss.hf import old_formats  # noqa: F401 (it registers the names in old pickles)
from tokenloss.hf.models import disable, enable, status
from tokenloss.hf.pickling import _restore  # noqa: F401 (pickles name it here)
from tokenloss.hf.settings import Status
from tokenloss.hf.trl_patches import enable_trl
from tokenloss.hf.verification import Report, verify

__all__ = ["Report", "Status", "disable", "enable", "enable_trl", "status", "verify"]
