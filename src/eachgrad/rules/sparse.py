"""A sparse batch times a weight, which looks up one row of the weight for each entry."""

from eachgrad.forms import Form, Rows
from eachgrad.graph import nodes
from eachgrad.graph.families.layers import first_factor
from eachgrad.graph.families.segments import entries
from eachgrad.rules import linear  # noqa: F401  (its rules must come first, to be overruled)
from eachgrad.rules.broadcast import times
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site


def _rows_are_sparse(site: Site) -> bool:
    return site.along(0) and nodes.saves_sparse(site.node, first_factor(site.node))


@rule("MmBackward0", 1, when=_rows_are_sparse, reads=["self"])
@rule("AddmmBackward0", 2, when=_rows_are_sparse, reads=["mat1", "alpha"])
@rule("SparseAddmmBackward0", 2, when=_rows_are_sparse, reads=["mat1", "alpha"])
def weight(site: Site) -> Form:
    rows, columns, values = entries(site._read(first_factor(site.node)))
    terms = Rows(columns[:, None], (site.grad[rows] * values[:, None])[:, None], site.shape[0])
    scaled = times(terms, site.saved("alpha") if site.slot == 2 else 1)
    return site._pooled(scaled, site._owners(0)[rows.cpu().numpy()])
