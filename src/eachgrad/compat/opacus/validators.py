"""Finding and fixing the stock layers that mix records or store them."""

import copy

from torch import nn

from eachgrad.errors import SamplesInteract
from eachgrad.privacy import replace_batch_norm
from eachgrad.privacy.checks.refusals import remedy_for, stores_or_mixes

__all__ = ["ModuleValidator"]


class ModuleValidator:
    """Opacus's class of this name. Far fewer layers are at fault here."""

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[SamplesInteract]:
        """Return an error for each layer at fault in its present mode, or raise the first."""
        errors = [
            SamplesInteract(
                f"Layer {path or '(the model)'} ({type(layer).__name__}) mixes or stores records, "
                f"so clipping cannot bound what one record does. {remedy_for(layer)}"
            )
            for path, layer in module.named_modules()
            if stores_or_mixes(layer)
        ]
        if strict and errors:
            raise errors[0]
        return errors

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        return not cls.validate(module)

    @classmethod
    def fix(cls, module: nn.Module, *, num_groups: int = 32) -> nn.Module:
        """Return a copy with GroupNorm for BatchNorm, and no InstanceNorm running statistics."""
        fixed = replace_batch_norm(copy.deepcopy(module), num_groups)
        for layer in fixed.modules():
            if isinstance(layer, nn.modules.instancenorm._InstanceNorm):
                layer.track_running_stats = False
                layer.running_mean = layer.running_var = layer.num_batches_tracked = None
        return fixed

    @classmethod
    def fix_and_validate(cls, module: nn.Module, *, num_groups: int = 32) -> nn.Module:
        fixed = cls.fix(module, num_groups=num_groups)
        cls.validate(fixed, strict=True)
        return fixed
