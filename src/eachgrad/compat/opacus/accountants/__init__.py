"""Opacus's accountants, on eachgrad's ledger. Its ``GaussianAccountant`` can understate ε."""

from eachgrad.compat.opacus.accountants.accountant import (
    IAccountant,
    PRVAccountant,
    RDPAccountant,
    create_accountant,
)

__all__ = ["IAccountant", "PRVAccountant", "RDPAccountant", "create_accountant"]
