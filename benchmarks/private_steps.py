"""One SGD step on a workload's whole batch: plain, and clipped and noised by each library.

Each function takes its own copy of the workload, and the optimiser that it must step.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

import eachgrad
from benchmarks.workloads import Workload

Step = Callable[[], object]
Builder = Callable[[Workload, Optimizer, float, float], Step | None]  # bound, noise multiplier


def losses_of(work: Workload) -> Tensor:
    return work.losses(work.model(work.inputs), work.targets)


def plain(work: Workload, optimizer: Optimizer, bound: float, noise: float) -> Step:
    def step() -> None:
        losses_of(work).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def plain_compiled(work: Workload, optimizer: Optimizer, bound: float, noise: float) -> Step:
    loss = torch.compile(lambda: losses_of(work).mean())

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def trainer(
    work: Workload, optimizer: Optimizer, bound: float, noise: float, **options: object
) -> Step:
    """The dataset is one batch, so that Poisson sampling takes the same records as the others."""
    private = eachgrad.PrivateTrainer(
        work.model,
        optimizer,
        TensorDataset(work.inputs, work.targets),
        lambda batch: work.losses(work.model(batch[0]), batch[1]),
        max_norm=bound,
        delta=1e-5,
        steps=10_000,
        noise_multiplier=noise,
        **{"batch_size": len(work.inputs)} | options,
    )

    def step() -> None:
        private.step()
        optimizer.zero_grad()

    step.trainer = private
    return step


compiled_trainer = partial(trainer, compile=True)


def share_compiled(step: Step) -> float:
    """Of the steps that a trainer has taken."""
    return step.trainer._run.tracer.compiled_passes / step.trainer.steps_taken


def trainer_on_stock_kernels(*settings: object) -> Step:
    return eachgrad.tuned_kernels(False)(trainer(*settings))


def opacus_hooks(work: Workload, optimizer: Optimizer, bound: float, noise: float) -> Step:
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    private = DPOptimizer(
        optimizer, noise_multiplier=noise, max_grad_norm=bound, expected_batch_size=len(work.inputs)
    )
    return plain(replace(work, model=GradSampleModule(work.model)), private, bound, noise)


def opacus_ghost(work: Workload, optimizer: Optimizer, bound: float, noise: float) -> Step:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    model = GradSampleModuleFastGradientClipping(work.model, max_grad_norm=bound)
    private = DPOptimizerFastGradientClipping(
        optimizer, noise_multiplier=noise, max_grad_norm=bound, expected_batch_size=len(work.inputs)
    )

    def step() -> None:
        losses = work.losses(model(work.inputs), work.targets)
        DPTensorFastGradientClipping(model, private, losses).backward()
        private.step()
        private.zero_grad()

    return step


def backpack_batch_grad(
    work: Workload, optimizer: Optimizer, bound: float, noise: float
) -> Step | None:
    from backpack import backpack, extend, extensions

    if any(isinstance(layer, nn.GroupNorm | nn.LayerNorm) for layer in work.model.modules()):
        return None  # BackPACK has no rule for them
    parameters = list(extend(work.model).parameters())

    def step() -> None:
        with backpack(extensions.BatchGrad()):
            losses_of(work).sum().backward()
        sums = _clipped([vars(parameter).pop("grad_batch") for parameter in parameters], bound)
        _update(work, optimizer, sums, bound * noise)

    return step


def vmap_grad(work: Workload, optimizer: Optimizer, bound: float, noise: float) -> Step:
    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return work.losses(torch.func.functional_call(work.model, weights, x[None]), y[None])[0]

    def step() -> None:
        weights = {name: value.detach() for name, value in _trained(work).items()}
        each = torch.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
        grads = each(weights, work.inputs, work.targets)
        _update(work, optimizer, _clipped(list(grads.values()), bound), bound * noise)

    return step


def sample_loop(work: Workload, optimizer: Optimizer, bound: float, noise: float) -> Step:
    parameters = list(_trained(work).values())

    def step() -> None:
        sums = [torch.zeros_like(parameter) for parameter in parameters]
        for x, y in zip(work.inputs.split(1), work.targets.split(1), strict=True):
            grads = torch.autograd.grad(work.losses(work.model(x), y), parameters)
            norm = torch.stack(torch._foreach_norm(grads)).norm().item()
            torch._foreach_add_(sums, grads, alpha=bound / max(norm, bound))
        _update(work, optimizer, sums, bound * noise)

    return step


def _trained(work: Workload) -> dict[str, Tensor]:
    return {name: p for name, p in work.model.named_parameters() if p.requires_grad}


def _clipped(grads: list[Tensor], bound: float) -> list[Tensor]:
    norms = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads]).norm(dim=0)
    return [torch.tensordot((bound / norms).clamp(max=1), grad, 1) for grad in grads]


def _update(work: Workload, optimizer: Optimizer, sums: Iterable[Tensor], deviation: float) -> None:
    for parameter, total in zip(_trained(work).values(), sums, strict=True):
        parameter.grad = total.add_(torch.randn_like(total), alpha=deviation).div_(len(work.inputs))
    optimizer.step()
    optimizer.zero_grad()


PRIVATE: dict[str, Builder] = {
    "eachgrad": trainer,
    "eachgrad, stock kernels": trainer_on_stock_kernels,
    "Opacus, hooks": opacus_hooks,
    "Opacus, ghost": opacus_ghost,
    "BackPACK": backpack_batch_grad,
    "vmap(grad)": vmap_grad,
    "loop over samples": sample_loop,
}


def built(builder: Builder, work: Workload, bound: float = 1.0) -> Step | None:
    """A step with noise. Its rate is tiny, so that every round sees much the same weights."""
    work = replace(work, model=copy.deepcopy(work.model))
    return builder(work, torch.optim.SGD(_trained(work).values(), lr=1e-6), bound, 1.0)


def noiseless_gradient(builder: Builder, work: Workload, bound: float) -> Tensor | None:
    """What a step without noise hands to its optimiser, as one vector."""
    work, seen = replace(work, model=copy.deepcopy(work.model)), []
    optimizer = torch.optim.SGD(_trained(work).values(), lr=0.0)
    optimizer.register_step_pre_hook(
        lambda *_: seen.append(torch.cat([p.grad.flatten() for p in _trained(work).values()]))
    )
    if (step := builder(work, optimizer, bound, 0.0)) is None:
        return None
    step()
    return seen[0].double()
