"""A Keras model that is set up for bursts: built and traced once, then reset for each."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import tensorflow as tf

from stability import Settings, Trace
from stability.settings import ClipMode
from stability.space import Floats
from sweeps.config import Config
from sweeps.project.workload import users_code
from sweeps.tasks import STOP_RULE_STEPS, Burst, Mode, Phase, StopRule
from sweeps.training import internals
from sweeps.training.binders import Binders, Reach
from sweeps.training.burst.close_look import looked_at
from sweeps.training.burst.held_out import HeldOutData
from sweeps.training.burst.loop import COLUMNS, LARGEST, LOSS, Loop
from sweeps.training.burst.observer import Observer
from sweeps.training.burst.one_call import OneCall
from sweeps.training.burst.plain_loop import PlainLoop
from sweeps.training.burst.probe import Yardstick, make_yardstick
from sweeps.training.compat import KERAS_2, keras, path_of
from sweeps.training.data.batches import Batch, Run, cut_at
from sweeps.training.model.built import Built
from sweeps.training.model.clipping import Clipper, own_clipping
from sweeps.training.model.initial import (
    Restart,
    draws,
    random_weights,
    select_scaled,
)
from sweeps.training.schedule import shorten_own_warmup

# Where bracketing starts if the optimizer's own rate is zero, as it is when a callback sets it.
FALLBACK_RATE = 1e-3


class Rig:
    def __init__(self, built: Built, config: Config, stop_rule: StopRule | None = None) -> None:
        self.built, self.config, self._stop_rule = built, config, stop_rule
        model = self.built.model
        optimizer = internals.inner_optimizer(model)

        initializers = random_weights(model, self.built.origins)
        self.first_draws = draws(model, initializers)
        self.scaled = select_scaled(model, list(initializers), config.init_weights)
        own_mode, own_clip = own_clipping(optimizer)
        self.clip_mode: ClipMode = config.clip_mode or own_mode
        self.clips_today = own_clip is not None
        self.clipper = Clipper(optimizer, self.clip_mode)
        self.reach = Reach(clip_mode=self.clip_mode, scaled=self.scaled)
        with users_code("The learning-rate schedule"):
            self.binders = binders = Binders(model, self.reach, self.clipper, config.space.optimizer or ())
        self.restart = Restart(
            model, initializers, self.scaled, scale=binders.scale.variables[0], kept=binders.variables
        )
        self.own_warmup = shorten_own_warmup(optimizer, config.steps)
        self.own = Settings(
            learning_rate=binders.rate.own or FALLBACK_RATE,
            batch_size=self.built.source.own_batch_size,
            clip=own_clip if own_mode == self.clip_mode else None,
            optimizer={name: binders.arguments.own[name] for name in binders.arguments.live},
        )
        self.why_plain = _why_plain(model, config)
        self._make_loops()

    def _make_loops(self) -> None:
        model, spec = self.built.model, self.built.source.spec
        self.plain_loop, self.compiled_loop = PlainLoop(model, self.clipper, spec), Loop(model, self.clipper, spec)
        self.loop = self.plain_loop if self.why_plain else self.compiled_loop
        vars(self).pop("one_call", None)

    def choose_arguments(self, burst: Burst) -> None:
        """Drop the traced steps if they hold another value of one of the optimizer's arguments."""
        if self.binders.arguments.choose(burst.settings):
            self._make_loops()

    def start(self, settings: Settings, seed: int, steps: int) -> list[tf.Tensor]:
        """Put the model at the start of a run, and return its first trainable weights."""
        self.binders.set(settings, steps)
        return self.restart(seed)

    @cached_property
    def yardstick(self) -> Yardstick | None:
        self.start(self.own, self.config.seed, self.config.steps)
        with users_code("Computing the loss"):
            return make_yardstick(self.built)

    @cached_property
    def observer(self) -> Observer:
        return Observer(self.built, self.yardstick)

    @cached_property
    def held_out(self) -> HeldOutData:
        return HeldOutData(self.built, self.yardstick, self.observer)

    @cached_property
    def one_call(self) -> OneCall:
        return OneCall(self.restart, self.binders, self.compiled_loop, self.observer)

    def position(self, burst: Burst) -> int:
        return self.built.source.position(burst.settings.batch_size)

    def seek(self, burst: Burst, position: int) -> None:
        self.built.source.seek(burst.settings.batch_size, position)

    def burst(self, burst: Burst) -> Trace:
        self.choose_arguments(burst)
        settings, seed, steps, mode = burst.settings, burst.seed, burst.steps, burst.mode
        runs = self.built.source.runs(settings.batch_size, steps, seed, pad=mode == "xla")
        if mode == "xla" and self.built.source.resident and (warmups := self.config.space.warmup_steps):
            runs = iter([_padded(next(runs), self.config.steps + int(warmups.high))])
        if self.takes_one_call(mode) and not self._stop_rule:
            record, trace = self.one_call.train(next(runs), settings=settings, seed=seed, steps=steps)
        else:
            record, trace = self._call_by_call(self.loop, runs, burst)
        return self._completed(trace, record, burst)

    def through_fit(self, burst: Burst) -> Trace:
        """A run through Keras's own `fit`, on this same model."""
        self.choose_arguments(burst)
        runs = self.built.source.runs(burst.settings.batch_size, burst.steps, burst.seed, pad=False)
        record, trace = self._call_by_call(self.plain_loop, runs, burst)
        return self._completed(trace, record, burst)

    def compare(self, burst: Burst) -> tuple[Trace, tuple[float, ...]]:
        if self.held_out.kind is None:
            return self.burst(burst), ()
        self.choose_arguments(burst)
        settings, first, start = burst.settings, *self._begin(burst)
        record, losses = self.held_out.train(
            burst, partial(self.loop.train, mode=burst.mode, clipped=settings.clip is not None)
        )
        trace = self.observer.trace(
            record, first=first, start=start, batch_size=settings.batch_size, clip=settings.clip
        )
        return self._completed(trace, record, burst), losses

    def _completed(self, trace: Trace, record: Floats, burst: Burst) -> Trace:
        def at_start(groups: Sequence[Batch]) -> Floats:
            self.start(burst.settings, burst.seed, burst.steps)
            return self.observer.settled_losses(groups)

        broken = self._first_to_blow_up(record) or trace.non_finite_variable
        trace = replace(trace, non_finite_variable=broken, warmup_steps=burst.settings.warmup_steps)
        at_end = partial(self.observer.settled_losses, batch_size=burst.settings.batch_size)
        return looked_at(trace, self.yardstick, end=at_end, start=at_start) if burst.rule > 1 else trace

    def takes_one_call(self, mode: Mode) -> bool:
        """Whether a burst is small enough that the calls around its loop would weigh."""
        observer = self.observer
        if self.why_plain:
            return False
        self.compiled_loop.step(mode)  # shows whether `tf.random` is used
        small = mode == "xla" and self.built.source.resident and observer.needs_one_pass
        return small and not self.loop.uses_global_randomness

    def _begin(self, burst: Burst) -> tuple[list[tf.Tensor], Floats | None]:
        """Put the model at the start of a burst, and return its first weights and its measure there."""
        if self.loop.uses_global_randomness or burst.mode == "eager":
            tf.random.set_seed(burst.seed)  # restarts `tf.random`, at the price of instantiating the graph again
        return self.start(burst.settings, burst.seed, burst.steps), self.observer.measure()

    def _call_by_call(self, loop: Loop | PlainLoop, runs: Iterable[Run], burst: Burst) -> tuple[Floats, Trace]:
        settings, observer, first, start = burst.settings, self.observer, *self._begin(burst)
        train = partial(loop.train, mode=burst.mode, clipped=settings.clip is not None)
        if self._stop_rule and burst.phase in (Phase.BRACKET, Phase.SEARCH):
            record, asked = np.empty((0, COLUMNS)), range(STOP_RULE_STEPS, burst.steps, STOP_RULE_STEPS)
            for run, step in cut_at(runs, asked):
                record = np.concatenate([record, train([run])])
                if not np.isfinite(record[-1]).all() or (step in asked and self._stop_rule(record[:, LOSS])):
                    break
        else:
            record = train(runs)
        trace = observer.trace(record, first=first, start=start, batch_size=settings.batch_size, clip=settings.clip)
        return record, trace

    def _first_to_blow_up(self, record: Floats) -> str | None:
        """One non-finite step ruins every weight, so ask which gradient led at the last step with a finite loss."""
        leaders = record[np.isfinite(record[:, LOSS]) & (record[:, LARGEST] >= 0), LARGEST]
        if np.isfinite(record).all() or not len(leaders):
            return None
        weights = self.built.model.trainable_weights
        return path_of(weights[int(leaders[-1])]) if self.clipper.gradients == len(weights) else None


def _padded(run: Run, steps: int) -> Run:
    """The run with room for so many steps, so that XLA compiles once for every length of warm-up."""
    more = (0, max(steps - len(run.sizes), 0))
    return replace(run, rows=np.pad(run.rows, (more, (0, 0))), sizes=np.pad(run.sizes, more, mode="edge"))


def _why_plain(model: keras.Model, config: Config) -> str:
    """Why bursts go through `fit` and not through the compiled loop; empty if they do not."""
    if KERAS_2:
        return "this is Keras 2"
    if missing := internals.missing_names(model):
        return f"Keras {keras.__version__} lacks {', '.join(missing)}, which the faster loop needs"
    return "the config says `trainer: plain`" if config.trainer == "plain" else ""
