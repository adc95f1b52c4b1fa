"""``PrivacyEngine``: checks Opacus's arguments, and ties loader, module and optimiser together."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from eachgrad import arguments
from eachgrad.compat.opacus import _checkpoints
from eachgrad.compat.opacus._clipping import ADAPTIVE, clipper_for
from eachgrad.compat.opacus._module import GradSampleModule, PrivateModule
from eachgrad.compat.opacus._optimizer import PrivateOptimizer
from eachgrad.compat.opacus.accountants import IAccountant, create_accountant
from eachgrad.compat.opacus.data_loader import DPDataLoader, PrivateLoader, batches_per_epoch
from eachgrad.compat.opacus.distributed import is_distributed, processes_of
from eachgrad.compat.opacus.validators import ModuleValidator
from eachgrad.errors import InvalidArgument
from eachgrad.privacy import checkpoint, dependencies, optimizers
from eachgrad.privacy.data.batches import Records, dataset_size
from eachgrad.privacy.loop.driver import Loop
from eachgrad.privacy.mechanism import GaussianNoise, Mechanism, PoissonSampler
from eachgrad.privacy.mechanism.budget import warn_of_large_delta
from eachgrad.privacy.processes import Processes
from eachgrad.privacy.report import Report, versions

_CHOICES = {
    "loss_reduction": ("mean", "sum"),
    "clipping": ("flat", "per_layer", "adaptive"),
    "grad_sample_mode": ("hooks", "functorch", "ew", "ghost"),
}
_TOLERANCES = ("epsilon_tolerance", "eps_error", "delta_error")  # Calibration is finer anyway.


class PrivacyEngine:
    """Makes a usual training loop private, with Opacus 1.6's arguments.

    Noise and batches come from an OS-keyed AES stream, unless you give a seeded
    ``noise_generator``; ``secure_mode=True`` rules that out.

    >>> model = nn.Linear(3, 1)
    >>> engine = PrivacyEngine()
    >>> model, optimizer, loader = engine.make_private(
    ...     module=model,
    ...     optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    ...     data_loader=DataLoader(torch.randn(100, 3), batch_size=10),
    ...     noise_multiplier=2.0,
    ...     max_grad_norm=1.0,
    ... )
    >>> for x in loader:
    ...     optimizer.zero_grad()
    ...     model(x).square().mean().backward()
    ...     optimizer.step()
    >>> round(engine.get_epsilon(1e-5), 1)
    0.8
    """

    def __init__(self, *, accountant: str = "prv", secure_mode: bool = False) -> None:
        dependencies.require()
        self._plans: list[dict[str, Any]] = []  # What each make_private fixed for its whole run.
        self._is_seeded = False
        self.accountant = create_accountant(accountant)
        self.secure_mode = secure_mode

    @property
    def accountant(self) -> IAccountant:
        """Until ``make_private``, it may be replaced by another of eachgrad's."""
        return self._accountant

    @accountant.setter
    def accountant(self, accountant: IAccountant) -> None:
        if not isinstance(accountant, IAccountant):
            raise InvalidArgument(
                f"A {type(accountant).__qualname__} from {type(accountant).__module__} would not "
                "be told of the steps. Take one from eachgrad.compat.opacus.accountants."
            )
        if self._plans:
            raise InvalidArgument(
                "make_private has tied the steps to the present accountant, so a new one would "
                "miss them. Set it before make_private, or use accountant.load_state_dict."
            )
        self._accountant, accountant._has_engine = accountant, True

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        criterion: Callable[..., Tensor] | None = None,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: torch.Generator | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        **adaptive: Any,
    ) -> tuple[Any, ...]:
        """Return the module, optimiser and loader to train with.

        Every ``grad_sample_mode`` gives the same updates; ``"ghost"`` also returns the criterion,
        before the loader. With ``wrap_model=False``, keep using your own module: the first result
        is then an object whose ``cleanup()`` removes the hooks. ``clipping="adaptive"`` takes the
        keywords of Opacus's ``AdaClipDPOptimizer``.
        """
        _check_choices(
            loss_reduction=loss_reduction, clipping=clipping, grad_sample_mode=grad_sample_mode
        )
        arguments.instance("module", module, nn.Module)
        _refuse(poisson_sampling, [name for name in adaptive if name not in ADAPTIVE])
        if noise_generator is not None:
            arguments.instance("noise_generator", noise_generator, torch.Generator)
            if self.secure_mode:
                raise InvalidArgument("secure_mode rules out a noise_generator. Leave one out.")
        if getattr(criterion, "reduction", loss_reduction) != loss_reduction:
            raise InvalidArgument(
                f"The criterion's reduction is not loss_reduction={loss_reduction!r}. Match them."
            )
        noise_multiplier = arguments.not_negative("noise_multiplier", noise_multiplier)
        wrapper, module = module, module._module if isinstance(module, GradSampleModule) else module
        if isinstance(optimizer, PrivateOptimizer):
            optimizer = optimizer.original_optimizer
        optimizers.check_optimizer(optimizer)
        processes, distributed = processes_of(module), is_distributed(module)
        clipper = clipper_for(processes.model, optimizer, clipping, max_grad_norm, adaptive)
        ModuleValidator.validate(module, strict=True)
        batches = batches_per_epoch(data_loader, distributed)
        size = dataset_size(data_loader.dataset)
        mean, batch_dim = loss_reduction == "mean", 0 if batch_first else 1

        sampler, noise = PoissonSampler(size, 1 / batches), GaussianNoise(noise_multiplier)
        mechanism = Mechanism(sampler, clipper, noise, divisor=size // batches if mean else 1)
        records = Records(data_loader.dataset, data_loader.collate_fn, views=1)
        processes.start((mechanism, batch_dim), records, {"model": processes.model})
        if distributed and not self._plans:
            self.accountant._rename(processes.random_bytes(16).hex())
        ledger, seed = self.accountant._settled(), _seed(noise_generator, processes)
        if isinstance(wrapper, GradSampleModule):
            wrapper.remove_hooks()
        loop = Loop(
            mechanism, processes, optimizer, records, ledger, seed, mean=mean, batch_dim=batch_dim
        )
        plan = {"len(dataset)": size, "batch_size": size // batches}
        began = {"clipping": clipping, "max_norm": clipper.bound} if clipper.adaptation else {}
        self._plans.append(plan | began)
        self._is_seeded |= seed is not None
        loader = PrivateLoader.from_data_loader(
            data_loader,
            distributed=distributed,
            batch_first=batch_first,
            rand_on_empty=rand_on_empty,
        )._join(loop)
        if isinstance(data_loader, DPDataLoader) and not isinstance(data_loader, PrivateLoader):
            data_loader._join(loop)  # A framework goes on with the loader that it already has.
        private = PrivateOptimizer(loop, size // batches, loss_reduction)
        settings = {"batch_first": batch_first, "loss_reduction": loss_reduction}
        wrapped = PrivateModule(module, loop.recorder, **settings) if wrap_model else loop.recorder
        if grad_sample_mode == "ghost":
            return wrapped, private, _ghost_criterion(criterion, loss_reduction), loader
        return wrapped, private, loader

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: float,
        max_grad_norm: float | Sequence[float],
        alphas: Iterable[float] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """``make_private``, with the least noise that ends ``epochs`` within ``target_epsilon``.

        Steps that this engine has already counted come out of the same budget.
        """
        batches = batches_per_epoch(data_loader, is_distributed(module))
        target = arguments.positive("target_epsilon", target_epsilon)
        delta = arguments.probability("target_delta", target_delta)
        steps = math.ceil(arguments.positive("epochs", epochs) * batches)
        warn_of_large_delta(delta, dataset_size(data_loader.dataset), stacklevel=3)
        return self.make_private(
            module=module,
            optimizer=optimizer,
            data_loader=data_loader,
            noise_multiplier=self.accountant._noise_for(target, delta, 1 / batches, steps, alphas),
            max_grad_norm=max_grad_norm,
            **{name: value for name, value in options.items() if name not in _TOLERANCES},
        )

    def get_epsilon(self, delta: float) -> float:
        """Return an upper bound on the ε spent so far."""
        return self.accountant.get_epsilon(delta)

    def report(self, delta: float | None = None) -> Report:
        """Return the privacy statement of the steps so far, to print or to save."""
        ledger, plans = self.accountant._settled(), self._plans
        caveats = {
            "seed": self._is_seeded,
            "unrecorded": ledger.steps > self.accountant._own_steps(),
        }
        return Report(
            "records",
            ledger.entries(),
            delta=None if delta is None else arguments.probability("delta", delta),
            settings=plans[0] if plans and plans.count(plans[0]) == len(plans) else {},
            caveats=frozenset(name for name, holds in caveats.items() if holds),
            versions=versions(),
        )

    def is_compatible(
        self, *, module: nn.Module, optimizer: object = None, data_loader: object = None
    ) -> bool:
        """Whether the module has no stock layer that mixes or stores records."""
        return ModuleValidator.is_valid(module)

    def validate(
        self, *, module: nn.Module, optimizer: object = None, data_loader: object = None
    ) -> None:
        """Raise ``SamplesInteract`` unless ``is_compatible``."""
        ModuleValidator.validate(module, strict=True)

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        return ModuleValidator.fix_and_validate(module)

    def save_checkpoint(
        self,
        *,
        path: checkpoint.File,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: checkpoint.Stateful | None = None,
        grad_clip_scheduler: checkpoint.Stateful | None = None,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
        torch_save_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Save the parts and the privacy spent. A path is replaced whole or not at all."""
        if torch_save_kwargs:
            raise InvalidArgument(
                "torch_save_kwargs could write a file that does not load safely. Leave it out."
            )
        state = module.state_dict(**(module_state_dict_kwargs or {}))
        parts = _parts(optimizer, noise_scheduler, grad_clip_scheduler)
        extras, report = checkpoint_dict or {}, self.report().to_dict()
        _checkpoints.save(path, self.accountant, state, parts, extras, report)

    def load_checkpoint(
        self,
        *,
        path: checkpoint.File,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: checkpoint.Stateful | None = None,
        grad_clip_scheduler: checkpoint.Stateful | None = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
        torch_load_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Load the parts, and return the checkpoint's other entries. ε never falls."""
        parts = _parts(optimizer, noise_scheduler, grad_clip_scheduler)
        options = module_load_dict_kwargs or {}, torch_load_kwargs or {}
        return _checkpoints.load(path, self.accountant, module, parts, *options)


def _seed(generator: torch.Generator | None, processes: Processes) -> int | None:
    """A generator that nobody has seeded gives the same numbers everywhere, so it keys nothing."""
    seed = torch.tensor(-1)
    if generator is not None and generator.initial_seed() != torch.Generator().initial_seed():
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
    first = int(processes.from_first(seed))
    return None if first < 0 else first


def _parts(*parts: checkpoint.Stateful | None) -> _checkpoints.StatefulParts:
    return dict(zip(("optimizer", "noise_scheduler", "grad_clip_scheduler"), parts, strict=True))


def _check_choices(**given: str) -> None:
    for name, value in given.items():
        if value not in _CHOICES[name]:
            raise InvalidArgument(f"eachgrad has no {name}={value!r}. Use one of {_CHOICES[name]}.")


def _refuse(poisson_sampling: bool, unsupported: list[str]) -> None:
    if unsupported:
        raise InvalidArgument(f"eachgrad cannot honour {', '.join(unsupported)}. Leave it out.")
    if not poisson_sampling:
        raise InvalidArgument(
            "With poisson_sampling=False the accountant's ε would not hold. Leave it out. Under "
            "Lightning, wrap the data module in DPLightningDataModule."
        )


def _ghost_criterion(
    criterion: Callable[..., Tensor] | None, reduction: str
) -> Callable[..., Tensor]:
    loss = nn.CrossEntropyLoss(reduction=reduction) if criterion is None else criterion

    def call(*inputs: Any, shape: object = None, **options: Any) -> Tensor:
        # `shape` tells Opacus which rows are one record's. Here the model's outputs do.
        return loss(*inputs, **options)

    return call
