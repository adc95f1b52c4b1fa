"""Schedules for the noise and for the clipping bound. Each step is charged at the noise it had."""

from collections.abc import Callable
from typing import Any

from eachgrad import arguments
from eachgrad.errors import InvalidArgument

__all__ = [
    "ExponentialGradClip",
    "ExponentialNoise",
    "LambdaGradClip",
    "LambdaNoise",
    "StepGradClip",
    "StepNoise",
]


class _Schedule:
    """Sets one attribute of the optimiser. Its state has Opacus's keys, and the present value."""

    _ATTRIBUTE: str

    def __init__(self, optimizer: Any, *, last_epoch: int = -1) -> None:
        if not hasattr(optimizer, self._ATTRIBUTE):
            raise InvalidArgument(
                f"The optimiser has no {self._ATTRIBUTE}. Use the one that make_private returned."
            )
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.step()

    def step(self) -> None:
        self.last_epoch += 1
        setattr(self.optimizer, self._ATTRIBUTE, getattr(self, f"get_{self._ATTRIBUTE}")())

    def state_dict(self) -> dict[str, Any]:
        """Without any function, which could not be loaded safely."""
        state = {k: x for k, x in vars(self).items() if k != "optimizer" and not callable(x)}
        return state | {self._ATTRIBUTE: getattr(self.optimizer, self._ATTRIBUTE)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict)
        if self._ATTRIBUTE in state:
            setattr(self.optimizer, self._ATTRIBUTE, state.pop(self._ATTRIBUTE))
        vars(self).update(state)

    def _next(self, value: float) -> float:
        raise NotImplementedError


class _NoiseScheduler(_Schedule):
    _ATTRIBUTE = "noise_multiplier"

    def get_noise_multiplier(self) -> float:
        return self._next(self.optimizer.noise_multiplier)


class _GradClipScheduler(_Schedule):
    _ATTRIBUTE = "max_grad_norm"

    def get_max_grad_norm(self) -> float:
        return self._next(self.optimizer.max_grad_norm)


class _Stepwise(_Schedule):
    def __init__(
        self, optimizer: Any, *, step_size: int, gamma: float, last_epoch: int = -1
    ) -> None:
        self.step_size = arguments.count("step_size", step_size)
        self.gamma = arguments.not_negative("gamma", gamma)
        super().__init__(optimizer, last_epoch=last_epoch)

    def _next(self, value: float) -> float:
        is_due = self.last_epoch and not self.last_epoch % self.step_size
        return value * self.gamma if is_due else value


class _Exponential(_Stepwise):
    def __init__(self, optimizer: Any, *, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, step_size=1, gamma=gamma, last_epoch=last_epoch)


class StepNoise(_Stepwise, _NoiseScheduler):
    """Multiplies the noise by ``gamma`` at every ``step_size``-th call of ``step``."""


class StepGradClip(_Stepwise, _GradClipScheduler):
    """Multiplies the bound by ``gamma`` at every ``step_size``-th call of ``step``."""


class ExponentialNoise(_Exponential, _NoiseScheduler):
    """Multiplies the noise by ``gamma`` at each call of ``step``."""


class ExponentialGradClip(_Exponential, _GradClipScheduler):
    """Multiplies the bound by ``gamma`` at each call of ``step``."""


class LambdaNoise(_NoiseScheduler):
    """The first noise, times ``noise_lambda(calls of step)``."""

    def __init__(
        self, optimizer: Any, *, noise_lambda: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        self.noise_lambda = noise_lambda
        self.base_noise_multiplier: float = getattr(optimizer, self._ATTRIBUTE, 0.0)
        super().__init__(optimizer, last_epoch=last_epoch)

    def _next(self, value: float) -> float:
        return self.base_noise_multiplier * self.noise_lambda(self.last_epoch)


class LambdaGradClip(_GradClipScheduler):
    """The first bound, times ``scheduler_function(calls of step)``."""

    def __init__(
        self, optimizer: Any, *, scheduler_function: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        self.scheduler_function = scheduler_function
        self.base_max_grad_norm: float = getattr(optimizer, self._ATTRIBUTE, 0.0)
        super().__init__(optimizer, last_epoch=last_epoch)

    def _next(self, value: float) -> float:
        return self.base_max_grad_norm * self.scheduler_function(self.last_epoch)
