"""Finding and fixing the stock layers that mix records or store them."""

import copy
import math
from functools import partial
from typing import Any

from torch import nn

from eachgrad import arguments, internals
from eachgrad.compat.opacus.validators import errors
from eachgrad.errors import InvalidArgument
from eachgrad.internals import BatchNormBase
from eachgrad.privacy.batch_norm import group_norm_like, replace_layers
from eachgrad.privacy.refusals import remedy_for, stores_or_mixes

__all__ = ["ModuleValidator"]

_INSTANCE_NORMS: dict[type[nn.Module], type[nn.Module]] = {
    nn.BatchNorm1d: nn.InstanceNorm1d,
    nn.BatchNorm2d: nn.InstanceNorm2d,
    nn.BatchNorm3d: nn.InstanceNorm3d,
}


class ModuleValidator:
    """Opacus's class of this name. Far fewer layers are at fault here."""

    @classmethod
    def validate(
        cls, module: nn.Module, *, strict: bool = False
    ) -> list[errors.UnsupportedModuleError]:
        """Return an error for each layer at fault in its present mode, or raise the first."""
        found = [_error(*named) for named in module.named_modules() if stores_or_mixes(named[1])]
        if strict and found:
            raise found[0]
        return found

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        return not cls.validate(module)

    @classmethod
    def fix(
        cls, module: nn.Module, *, num_groups: int | None = None, replace_bn_with_in: bool = False
    ) -> nn.Module:
        """Return the copy that Opacus would: each trainable BatchNorm becomes a new GroupNorm.

        It has ``num_groups`` groups, or gcd(32, channels). InstanceNorm keeps no statistics.

        >>> ModuleValidator.fix(nn.BatchNorm2d(48)).num_groups
        16
        """
        groups = arguments.optional_count("num_groups", num_groups)
        if replace_bn_with_in and groups is not None:
            raise InvalidArgument("replace_bn_with_in rules out num_groups. Leave one out.")
        replace = partial(_replacement, groups, replace_bn_with_in)
        fixed = replace_layers(copy.deepcopy(module), replace, warns=True)
        for layer in fixed.modules():
            if isinstance(layer, internals.InstanceNormBase):
                layer.track_running_stats = False
                layer.running_mean = layer.running_var = layer.num_batches_tracked = None
        return fixed

    @classmethod
    def fix_and_validate(cls, module: nn.Module, **options: Any) -> nn.Module:
        fixed = cls.fix(module, **options)
        cls.validate(fixed, strict=True)
        return fixed


def _error(path: str, layer: nn.Module) -> errors.UnsupportedModuleError:
    is_replaced = isinstance(layer, BatchNormBase)
    kind = (
        errors.ShouldReplaceModuleError if is_replaced else errors.IllegalModuleConfigurationError
    )
    return kind(
        f"Layer {path or '(the model)'} ({type(layer).__name__}) mixes or stores records, so "
        f"clipping cannot bound what one record does. {remedy_for(layer)}"
    )


def _replacement(
    groups: int | None, by_instance: bool, name: str, layer: BatchNormBase
) -> nn.Module:
    if not any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
        return layer
    channels = layer.num_features
    if by_instance:
        if type(layer) not in _INSTANCE_NORMS:
            raise errors.UnsupportableModuleError(
                f"{name} has no InstanceNorm that is like it. Leave replace_bn_with_in out."
            )
        return _INSTANCE_NORMS[type(layer)](channels).train(layer.training)
    if groups is not None and channels % groups:
        raise InvalidArgument(
            f"{name} has {channels} channels, which num_groups={groups} does not divide. Leave "
            "num_groups out, or use eachgrad.privacy.replace_batch_norm, which takes a limit."
        )
    norm = group_norm_like(name, layer, groups or math.gcd(32, channels))
    norm.eps = 1e-5  # Opacus builds the layer anew, with torch's defaults.
    norm.reset_parameters()
    return norm.requires_grad_()
