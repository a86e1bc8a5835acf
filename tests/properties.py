"""Hypothesis's settings for the property tests of the losses."""

from hypothesis import HealthCheck, settings


def repeatable(examples):
    """The same examples at every run, however slow the machine."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
