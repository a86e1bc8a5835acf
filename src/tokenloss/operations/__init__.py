"""The PyTorch operations that lazy logits support. Importing a module registers its rules.

The rules of the first two modules keep to what our kernels compute, and so are tried first.
"""

# ruff: noqa: F401, I001
from tokenloss.operations import formulas, statistics
from tokenloss.operations import casts, classes, indexing, losses, pointwise, products
from tokenloss.operations import reductions, rewrites, tokens, writes
