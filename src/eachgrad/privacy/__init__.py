"""Differentially private training. Needs the ``privacy`` extra."""

from eachgrad.privacy.accounting import epsilon_for, noise_for
from eachgrad.privacy.auditing import Audit, audit
from eachgrad.privacy.batch_norm import replace_batch_norm
from eachgrad.privacy.checks.policy import Findings
from eachgrad.privacy.mechanism import Whitening
from eachgrad.privacy.report import Report
from eachgrad.privacy.trainer import PrivateTrainer

__all__ = [
    "Audit",
    "Findings",
    "PrivateTrainer",
    "Report",
    "Whitening",
    "audit",
    "epsilon_for",
    "noise_for",
    "replace_batch_norm",
]
