"""A divergence from a teacher, measured in the same pass as a loss's other statistics."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from tokenloss.backends.protocol import Divergence, Stats
from tokenloss.checks import check_choice, check_number
from tokenloss.engine.spec import LossSpec, Objective
from tokenloss.logits import unwrap
from tokenloss.losses.divergence import (
    AgainstBuckets,
    Teacher,
    buckets_of,
    jensen_shannon,
    paired_spec,
)
from tokenloss.losses.top_k import TopK
from tokenloss.tokens import Tokens

DivergenceName = Literal["kl", "reverse_kl", "js", "total_variation"]

_KINDS = {
    "kl": Divergence("forward"),
    "reverse_kl": Divergence("reverse"),
    "total_variation": Divergence("total_variation"),
}
_NAMES = get_args(DivergenceName)


class Comparison(NamedTuple):
    """A spec that also measures the divergence.

    The engine gives `stats.divergence` for a whole teacher. For a `TopK` it gives the logprobs of
    the buckets, and `against` makes the divergence from those and from `per_token`.
    """

    spec: LossSpec
    against: AgainstBuckets | None = None
    per_token: tuple[Tensor, ...] = ()

    def detached(self, stats: Stats, tokens: Tokens) -> Stats:
        """`stats` with the divergence, for a report."""
        if self.against is None:
            return stats
        found = self.against.divergences(stats, *self.per_token).detach()
        return stats._replace(divergence=tokens.blank(found))

    def serving(self, objective: Objective) -> Objective:
        """An objective that may read `stats.divergence`. It takes `per_token` before its own."""
        return objective if self.against is None else _WithBuckets(self.against, objective)


@dataclass(frozen=True)  # and no tuple, so that the engine never runs it on a chunk
class _WithBuckets:
    against: AgainstBuckets
    objective: Objective

    def losses(self, stats: Stats, ids: Tensor, buckets: Tensor, *per_token: Tensor) -> Tensor:
        stats = stats._replace(divergence=self.against.divergences(stats, ids, buckets))
        return self.objective.losses(stats, *per_token)


def compare(
    tokens: Tokens,
    spec: LossSpec,
    teacher: Teacher,
    divergence: DivergenceName,
    beta: float,
    name: str,
    temperature: float | Tensor,
) -> Comparison:
    """Add `teacher` to `spec`. `temperature` is the divergence's own, and errors call it `name`."""
    check_choice("divergence", divergence, _NAMES)
    beta = check_number("beta", beta, least=0, most=1)
    kind = jensen_shannon(beta) if divergence == "js" else _KINDS[divergence]
    soft = tokens.temperatures(name, temperature)
    soft_temperature = tokens.constant(1.0) if soft is None else soft
    token_inputs = spec.token_inputs._replace(soft_temperature=soft_temperature)
    if isinstance(teacher, TopK):
        ids, buckets = buckets_of(teacher, tokens, name, temperature)
        fields = (*spec.differentiable, "id_logprobs", "rest_logprob")
        spec = spec._replace(token_inputs=token_inputs._replace(ids=ids), differentiable=fields)
        return Comparison(spec, AgainstBuckets.of(teacher, kind), (ids, buckets))
    source = paired_spec(tokens, unwrap(teacher, "teacher")[0], kind, "teacher").teacher
    fields = (*spec.differentiable, "divergence")
    return Comparison(
        spec._replace(
            token_inputs=token_inputs, differentiable=fields, teacher=source, divergence=kind
        )
    )
