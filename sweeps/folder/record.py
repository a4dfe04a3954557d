"""A finished run as the ledger keeps it, and its final outcome."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stability import Observation, Outcome, Trace
from stability.observation import reconcile
from stability.outcome import failure_step
from stability.stored import Stored
from sweeps.tasks import SWEPT, Burst, Failure, Reply


@dataclass(frozen=True, kw_only=True)
class Record(Stored):
    """A finished run, without its curves."""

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
    checkpoint_losses: tuple[float, ...] = ()  # of a run that compares settings
    outcome_is_fixed: bool = False  # its curves were not kept, so its outcome is not judged again

    @property
    def outcome(self) -> Outcome:
        return self.observation.outcome

    @classmethod
    def of(cls, burst: Burst, reply: Reply) -> "Record":
        return cls(
            burst=burst,
            observation=replace(Observation.of(burst.settings, None), is_short=bool(burst.patience)),
            stream_position=reply.stream_position,
            seconds=reply.seconds,
            worker=reply.worker,
            threads=reply.threads,
            failure=reply.failure,
        ).labelled(reply.trace)

    def labelled(self, trace: Trace | None) -> "Record":
        """With all that the run's own trace says."""
        if trace is None:
            return self
        observation = Observation.of(self.burst.settings, trace)
        if self.burst.patience:
            observation = replace(observation, is_short=True, share=len(trace.losses) / self.burst.steps)
        # A slow burst may yet be found to have collapsed, when other bursts are known.
        ending = observation.outcome if observation.outcome.diverged else Outcome.COLLAPSED
        return replace(
            self,
            observation=observation,
            steps_run=len(trace.losses),
            failure_step=failure_step(trace, ending),
            failure_site=trace.non_finite_variable or trace.most_moved_variable,
            clip_size=trace.clip_size,
            clipped_share=trace.clipped_share,
        )


def settled(records: Sequence[Record], constant_loss: float | None, *, among: Sequence[Record]) -> list[Record]:
    """Records with their final outcomes, which for some runs depend on the bursts `among` a sweep's runs."""
    if not records:
        return []
    peers = [record.observation for record in among if record.burst.phase in SWEPT]
    observations = reconcile([record.observation for record in records], among=peers, constant_loss=constant_loss)
    return [one if one.outcome_is_fixed else _with(one, seen) for one, seen in zip(records, observations, strict=True)]


def _with(record: Record, observation: Observation) -> Record:
    if record.failure:
        observation = replace(observation, error=record.failure.headline)
    if observation.outcome.diverged:
        return replace(record, observation=observation)
    return replace(record, observation=observation, failure_step=None, failure_site=None)
