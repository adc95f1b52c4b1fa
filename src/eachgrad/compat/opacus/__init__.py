"""Opacus 1.6's interface on eachgrad's engine. Needs the ``privacy`` extra, and not Opacus."""

from eachgrad.compat.opacus._engine import PrivacyEngine
from eachgrad.compat.opacus.grad_sample import GradSampleModule
from eachgrad.compat.opacus.utils.batch_memory_manager import BatchMemoryManager
from eachgrad.compat.opacus.validators import ModuleValidator

__all__ = ["BatchMemoryManager", "GradSampleModule", "ModuleValidator", "PrivacyEngine"]
