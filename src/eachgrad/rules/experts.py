"""``grouped_mm``, in which each run of rows meets the weight of one expert."""

from itertools import pairwise

from eachgrad.forms import Form, Outer, Piece, added, move, pooled
from eachgrad.graph.layout import NOBODY
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site


def _rows_meet_experts(site: Site) -> bool:
    return (len(site.output_shape), len(site.shape)) == (2, 3) and site.along(0)


@rule("GroupedMmBackward0", 1, when=_rows_meet_experts, reads=["self", "offs"])
def expert_weights(site: Site) -> Form:
    inputs, grads, owners = site.narrow("self")[:, None], site.narrow_grad[:, None], site._owners(0)
    runs = [slice(*ends) for ends in pairwise([0, *site.saved("offs").tolist()])]
    used = [expert for expert, rows in enumerate(runs) if (owners[rows] != NOBODY).any()]
    forms = []
    for expert in used or [0]:
        rows, place = runs[expert], Piece(site.shape, 0, range(expert, expert + 1))
        terms = move(Outer(inputs[rows], grads[rows], gradient=1), place)
        forms.append(pooled(terms, owners[rows], site._samples))
    return site._finish(added(forms))
