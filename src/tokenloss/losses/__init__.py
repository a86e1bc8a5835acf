"""The losses: formulas over per-token statistics. They know no device and no chunk."""
