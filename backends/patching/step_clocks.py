"""Which run and step a model call belongs to.

A `Schedule`'s sigmas here only count down the steps, so that a percent is a share of the scheduler's steps.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..sparse.schedule import Schedule
from .denoisers import Inputs

MOST_PROMPTS = 4


@dataclass(frozen=True)
class Moment:
    schedule: Schedule
    sigma: float
    starts_run: bool
    steps_left: int | None = None  # after this one; None without a scheduler

    @property
    def step(self) -> int:
        return self.schedule.step(self.sigma)


def _latent(inputs: Inputs) -> Tensor | None:
    return next((value for value in inputs.values() if isinstance(value, Tensor)), None)


def _timestep(inputs: Inputs) -> float | None:
    timestep = inputs.get("timestep")
    if isinstance(timestep, Tensor):
        return float(timestep.max())
    return float(timestep) if isinstance(timestep, int | float) else None


def stacked_prompts(inputs: Inputs) -> int:
    """A pipeline that batches its prompts repeats the latent for each."""
    latent = _latent(inputs)
    if latent is None or not latent.ndim or not len(latent):
        return 1
    counts = (count for count in range(MOST_PROMPTS, 1, -1) if len(latent) % count == 0)
    return next((n for n in counts if all(map(latent.chunk(n)[0].equal, latent.chunk(n)[1:]))), 1)


class SchedulerClock:
    """Follows a diffusers scheduler."""

    def __init__(self) -> None:
        self._timesteps: Any = None  # every run gets a new tensor
        self._distinct: list[float] = []  # second-order schedulers repeat them
        self._first = self._latest = 0

    def read(self, scheduler: Any, inputs: Inputs) -> Moment | None:
        """None where the scheduler is not running."""
        timesteps = getattr(scheduler, "timesteps", None)
        if timesteps is None or getattr(scheduler, "num_inference_steps", None) is None:
            return None
        is_new = timesteps is not self._timesteps
        distinct = list(dict.fromkeys(torch.as_tensor(timesteps).tolist())) if is_new else self._distinct
        if hasattr(scheduler, "step_index"):
            order = getattr(scheduler, "order", 1)
            steps = math.ceil(len(timesteps) / order)
            # Until its first step, a scheduler knows at most where it will begin.
            index = scheduler.step_index
            index = (getattr(scheduler, "begin_index", None) or 0) if index is None else index
            if index >= len(timesteps):
                return None
            place = index // order
        elif (timestep := _timestep(inputs)) is not None and distinct:
            steps = len(distinct)
            place = min(range(steps), key=lambda each: abs(distinct[each] - timestep))
        else:
            return None
        if starts_run := is_new or place < self._latest:
            self._timesteps, self._distinct, self._first = timesteps, distinct, place
        self._latest = place
        sigmas = [1 - each / steps for each in range(self._first, steps + 1)]
        return Moment(Schedule(sigmas, lambda percent: 1 - percent), 1 - place / steps, starts_run, steps - 1 - place)


class CallClock:
    """For a bare module: each call is a step, unless it repeats the last latent and timestep, as guidance does."""

    def __init__(self) -> None:
        self._steps = 0
        self._latent: Tensor | None = None
        self._first_timestep: float | None = None
        self._timestep: float | None = None

    def read(self, inputs: Inputs) -> Moment:
        latent, timestep = _latent(inputs), _timestep(inputs)
        has_moved = timestep != self._timestep
        if starts_run := not self._steps or (has_moved and timestep == self._first_timestep):
            self._steps, self._first_timestep = 0, timestep
        if starts_run or has_moved or not self._repeats(latent):
            self._steps += 1
            self._latent = None if latent is None else latent.detach().clone()
        self._timestep = timestep
        schedule = Schedule(range(self._steps, -1, -1), lambda percent: math.inf if percent < 1 else 0)
        return Moment(schedule, 1, starts_run)

    def _repeats(self, latent: Tensor | None) -> bool:
        last = self._latent
        return last is not None and latent is not None and last.device == latent.device and last.equal(latent)
