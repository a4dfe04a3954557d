"""A finished burst as the ledger keeps it, and its final outcome."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stability import Observation, Outcome
from stability.observation import reconcile
from stability.outcome import failure_step
from stability.stored import Stored
from sweeps.tasks import Burst, Failure, Phase, Reply


@dataclass(frozen=True, kw_only=True)
class Record(Stored):
    """A finished burst, without its curves."""

    burst: Burst
    observation: Observation
    steps_run: int = 0
    failure_step: int | None = None
    failure_site: str | None = None  # the variable that was first found non-finite, or else the one that moved most
    clip_size: float | None = None
    clipped_share: float | None = None
    stream_position: int = 0
    seconds: float = 0.0
    worker: str = ""
    threads: int | None = None
    failure: Failure | None = None

    @property
    def outcome(self) -> Outcome:
        return self.observation.outcome

    @classmethod
    def of(cls, burst: Burst, reply: Reply) -> "Record":
        observation = Observation.of(burst.settings, reply.trace)
        record = cls(
            burst=burst,
            observation=observation if burst.rule > 1 else replace(observation, noise=None),
            stream_position=reply.stream_position,
            seconds=reply.seconds,
            worker=reply.worker,
            threads=reply.threads,
            failure=reply.failure,
        )
        if (trace := reply.trace) is None:
            return record
        # A slow burst may yet be found to have collapsed, when other bursts are known.
        ending = record.outcome if record.outcome.diverged else Outcome.COLLAPSED
        return replace(
            record,
            steps_run=len(trace.losses),
            failure_step=failure_step(trace, ending),
            failure_site=trace.non_finite_variable or trace.most_moved_variable,
            clip_size=trace.clip_size,
            clipped_share=trace.clipped_share,
        )


def settled(
    records: Sequence[Record], constant_loss: float | None, *, among: Sequence[Record] | None = None
) -> list[Record]:
    """Records with their final outcomes, which for some bursts depend on the sweep's other bursts."""
    peers = [record.observation for record in (among or records) if record.burst.phase is not Phase.CONFIRM]
    observations = reconcile([record.observation for record in records], among=peers, constant_loss=constant_loss)
    relabelled = (
        replace(record, observation=replace(o, error=record.failure.headline) if record.failure else o)
        for record, o in zip(records, observations, strict=True)
    )
    return [r if r.outcome.diverged else replace(r, failure_step=None, failure_site=None) for r in relabelled]
