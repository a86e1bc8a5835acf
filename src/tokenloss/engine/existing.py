"""Jobs with no head. They need no plan, chunk or buffer, and are too short to pay for any."""

from tokenloss.backends.protocol import Backend, Block, Source, Stats
from tokenloss.engine.blocks import TokenRows, block_of
from tokenloss.engine.costs import habits_of
from tokenloss.engine.gradients import DenseGradient
from tokenloss.engine.job import Goal, Job
from tokenloss.engine.outcome import Gradients, Outcome, empty_stats
from tokenloss.engine.sweeps import Sweeper


def forward(job: Job, backend: Backend, goal: Goal | None) -> Outcome:
    """The statistics and, for a goal, which must be linear, the gradient."""
    stats, sweeper = empty_stats(job, job.tokens), _sweeper(job, backend)
    blocks = [_block(side) for side in job.sides]
    at_once = sweeper.is_at_once(goal)
    if not at_once:
        sweeper.measure(blocks, job.rows, stats)
    if goal is None:
        return Outcome(stats)
    sink = DenseGradient(job.student, overwrite=False)
    slopes = goal.slopes(stats, job.differentiable)
    sweeper.sweep(blocks, job.rows, stats, at_once, slopes, sink.destination(blocks[0]))
    return Outcome(stats, streamed=sink.finish())


def backward(job: Job, backend: Backend, stats: Stats, slopes: Stats) -> Gradients:
    blocks = [_block(side) for side in job.sides]
    sink = DenseGradient(job.student, job.options.overwrite)
    out = sink.destination(blocks[0])
    _sweeper(job, backend).sweep(blocks, job.rows, stats, False, slopes, out)
    return sink.finish()


def _sweeper(job: Job, backend: Backend) -> Sweeper:
    in_strips = backend.temporaries(job.teacher is not None)
    return Sweeper(job, backend, habits_of(job).strip_entries if in_strips else 0)


def _block(source: Source) -> Block:
    values, places = TokenRows.of(source.inputs)
    return block_of(source, "logits", values, slice(0, source.classes), places)
