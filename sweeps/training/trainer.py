"""A Keras workload in a worker: built and traced once, then reset for each burst."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import keras
import numpy as np
import tensorflow as tf

from stability import Settings, Trace
from stability.diagnosis import Diagnosis
from stability.space import ClipMode, Floats
from sweeps.config import Config
from sweeps.tasks import Burst, Diagnose, Mode, Profile
from sweeps.training import internals
from sweeps.training.apply import apply_settings
from sweeps.training.batches import Batch, Run
from sweeps.training.built import Build, build_workload
from sweeps.training.checks import diagnose_model
from sweeps.training.clipping import Clipper, own_clipping
from sweeps.training.close_look import looked_at
from sweeps.training.confirm import fit_and_trace
from sweeps.training.held_out import HeldOutData
from sweeps.training.initial import Restart, fingerprint, random_weights, redraw, seed_states, select_scaled
from sweeps.training.inspection import inspect_trainer
from sweeps.training.loop import LARGEST, LOSS, Loop
from sweeps.training.observer import Observer
from sweeps.training.one_call import OneCall
from sweeps.training.probe import Yardstick, make_yardstick
from sweeps.training.schedule import RateControl, shorten_own_warmup
from sweeps.workload import users_code

# Where bracketing starts if the optimizer's own rate is zero, as it is when a callback sets it.
FALLBACK_RATE = 1e-3


class KerasTrainer:
    def __init__(self, build: Build, config: Config) -> None:
        self.build, self.config = build, config
        self.built = build_workload(build, seed=config.seed)
        model = self.built.model
        optimizer = internals.inner_optimizer(model)

        initializers = random_weights(model, self.built.origins)
        self.scaled = select_scaled(model, list(initializers), config.init_weights)
        self._first_draws = self._draws(model, initializers)
        self.restart = Restart(model, initializers, self.scaled)

        own_mode, own_clip = own_clipping(optimizer)
        self.clip_mode: ClipMode = config.clip_mode or own_mode
        self.clips_today = own_clip is not None
        self.clipper = Clipper(optimizer, self.clip_mode)
        with users_code("The learning-rate schedule"):
            self.rate = RateControl(optimizer)
        self.own_warmup = shorten_own_warmup(optimizer, config.steps)
        self.own = Settings(
            learning_rate=self.rate.own or FALLBACK_RATE,
            batch_size=self.built.source.own_batch_size,
            clip=own_clip if own_mode == self.clip_mode else None,
        )
        self.loop = Loop(model, self.clipper, self.built.source.spec)

    @cached_property
    def yardstick(self) -> Yardstick | None:
        self.restart(self.config.seed, 1.0)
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
        return OneCall(self.restart, self.rate, self.loop, self.observer)

    def inspect(self, workers: int) -> Profile:
        return inspect_trainer(self, workers)

    def diagnose(self, task: Diagnose) -> Diagnosis:
        return diagnose_model(self.build, self.built, self.config, task)

    def position(self, burst: Burst) -> int:
        return self.built.source.position(burst.settings.batch_size)

    def seek(self, burst: Burst, position: int) -> None:
        self.built.source.seek(burst.settings.batch_size, position)

    def burst(self, burst: Burst) -> Trace:
        settings, seed, steps, mode = burst.settings, burst.seed, burst.steps, burst.mode
        runs = self.built.source.runs(settings.batch_size, steps, seed, pad=mode == "xla")
        if self.takes_one_call(mode):
            record, trace = self.one_call.train(next(runs), settings=settings, seed=seed, steps=steps)
        else:
            record, trace = self._call_by_call(runs, burst)
        return self._completed(trace, record, burst)

    def compare(self, burst: Burst) -> tuple[Trace, tuple[float, ...]]:
        if self.held_out.kind is None:
            return self.burst(burst), ()
        settings, first, start = burst.settings, *self._begin(burst)
        record, losses = self.held_out.train(burst, partial(self.loop.train, mode=burst.mode, clip=settings.clip))
        trace = self.observer.trace(
            record, first=first, start=start, batch_size=settings.batch_size, clip=settings.clip
        )
        return self._completed(trace, record, burst), losses

    def _completed(self, trace: Trace, record: Floats, burst: Burst) -> Trace:
        def at_start(groups: Sequence[Batch]) -> Floats:
            self.restart(burst.seed, burst.settings.init_scale)
            return self.observer.settled_losses(groups)

        trace = replace(trace, non_finite_variable=self._first_to_blow_up(record) or trace.non_finite_variable)
        at_end = partial(self.observer.settled_losses, batch_size=burst.settings.batch_size)
        return looked_at(trace, self.yardstick, end=at_end, start=at_start) if burst.rule > 1 else trace

    def takes_one_call(self, mode: Mode) -> bool:
        """Whether a burst is small enough that the calls around its loop would weigh."""
        observer = self.observer
        self.loop.step(mode)  # shows whether `tf.random` is used
        small = mode == "xla" and self.built.source.resident and observer.needs_one_pass
        return small and not self.loop.uses_global_randomness

    def _begin(self, burst: Burst) -> tuple[list[tf.Tensor], Floats | None]:
        """Put the model at the start of a burst, and return its first weights and its measure there."""
        settings, observer = burst.settings, self.observer
        if self.loop.uses_global_randomness or burst.mode == "eager":
            tf.random.set_seed(burst.seed)  # restarts `tf.random`, at the price of instantiating the graph again
        first = self.restart(burst.seed, settings.init_scale)
        self.rate.set(settings.learning_rate, burst.steps)
        return first, observer.measure()

    def _call_by_call(self, runs: Iterable[Run], burst: Burst) -> tuple[Floats, Trace]:
        settings, observer, first, start = burst.settings, self.observer, *self._begin(burst)
        record = self.loop.train(runs, mode=burst.mode, clip=settings.clip)
        trace = observer.trace(record, first=first, start=start, batch_size=settings.batch_size, clip=settings.clip)
        return record, trace

    def _first_to_blow_up(self, record: Floats) -> str | None:
        """One non-finite step ruins every weight, so ask which gradient led at the last step with a finite loss."""
        leaders = record[np.isfinite(record[:, LOSS]) & (record[:, LARGEST] >= 0), LARGEST]
        if np.isfinite(record).all() or not len(leaders):
            return None
        weights = self.built.model.trainable_weights
        return weights[int(leaders[-1])].path if self.clipper.gradients == len(weights) else None

    def confirm(self, burst: Burst) -> Trace:
        yardstick = self.yardstick
        fresh = build_workload(self.build, seed=burst.seed, like=self.built, with_optimizer=False)
        initializers = random_weights(fresh.model, fresh.origins)
        repeated = self._draws(fresh.model, initializers) & self._first_draws
        if repeated or fresh.randomness & self.built.randomness:  # `build` fixes its own seed
            redraw(fresh.model, initializers, burst.seed)
            keras.utils.set_random_seed(burst.seed)
        apply_settings(
            fresh.model,
            burst.settings,
            clip_mode=self.clip_mode,
            scaled=self.scaled,
            within_steps=burst.steps,
        )
        return fit_and_trace(fresh, burst, yardstick)

    @staticmethod
    def _draws(model: keras.Model, drawn: Iterable[int]) -> set[bytes]:
        weights = model.weights
        return {fingerprint(variable.numpy()) for variable in (*(weights[i] for i in drawn), *seed_states(model))}
