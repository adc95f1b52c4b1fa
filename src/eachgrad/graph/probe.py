"""Finding ownership by experiment, for one batch, below a node that no derivation covers.

Each sample gets a code: the half of the backward passes in which its loss takes part. A slice
whose gradient is non-zero in exactly the passes of one code is that sample's. No code contains
another, so a slice that two samples reach matches none. The test is for exact zeros, so it holds in
any precision, and a sample with a huge gradient cannot hide one with a tiny gradient.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import combinations, count, islice
from math import comb

import numpy as np
import torch
from torch import Tensor

from eachgrad.graph import nodes
from eachgrad.graph.containment import FiniteInputs
from eachgrad.graph.layout import NOBODY, Layout, Owners
from eachgrad.graph.nodes import Edge, Grads, Node, Shape
from eachgrad.graph.passes import nodes_that_run, visit_gradients
from eachgrad.graph.scaling import Scaler, Scaling
from eachgrad.graph.walk import Graph
from eachgrad.precision import widened

# One entry per dimension: the largest magnitude in each of its slices.
Profile = list[Tensor]

_FILLS = (0.5, 0.25)  # Not 0 or 1, where a saved output of tanh or sigmoid would mean no slope.


def codes(samples: int) -> Tensor:
    """``[passes, samples]``: who takes part in which pass. 16 samples need 6, and 924 need 12."""
    passes = next(m for m in count(2) if comb(m, m // 2) >= samples)
    table = torch.zeros(passes, samples, dtype=torch.bool, device="cpu")
    for sample, code in enumerate(islice(combinations(range(passes), passes // 2), samples)):
        table[list(code), sample] = True
    return table


def probe(
    root: Tensor,
    graph: Graph,
    edges: Sequence[Edge],
    start: Layout | None = None,
    scaler: Scaler | None = None,
) -> dict[Edge, Layout | None]:
    """Each edge's layout, or None where samples share it. ``start`` defaults to dimension 0.

    ``scaler``, given a pass's entry, keeps float16 gradients in range on their way to ``edges``.
    """
    start = start or Layout.along(tuple(root.shape), 0, len(root))
    table = codes(start.period)
    passes = _profiles(root, start, graph, edges, table, scaler)
    stand_ins = []
    if any(not part.isfinite().all() for one in passes for p in one.values() for part in p):
        for fill in _FILLS:
            with FiniteInputs(fill):
                stand_ins.append(_profiles(root, start, graph, edges, table, scaler))
    runs = [passes, *stand_ins]
    return {
        edge: _layout(graph.shapes[edge], [[one.get(edge) for one in run] for run in runs], table)
        for edge in edges
    }


def _profiles(
    root: Tensor,
    start: Layout,
    graph: Graph,
    edges: Sequence[Edge],
    table: Tensor,
    scaler: Scaler | None,
) -> list[dict[Edge, Profile]]:
    # Unequal weights keep two samples' gradients from cancelling.
    weights = 1 + torch.rand(root.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    by_node = {node: set[int]() for node, _ in edges}
    for node, output in edges:
        by_node[node].add(output)

    def note(scaling: Scaling | None, node: Node, grads: Grads) -> Grads | None:
        for output in by_node.get(node, ()):
            if (grad := grads[output]) is not None:
                passes[-1][node, output] = _profile(grad)
        return None if scaling is None or node in by_node else scaling.rescaled(node, grads)

    above = nodes_that_run(graph, by_node) if scaler else set()
    passes: list[dict[Edge, Profile]] = []
    for members in table:
        passes.append({})
        cotangent = weights.view(-1, start.period, start.block) * members[:, None]
        cotangent = cotangent.view(root.shape).to(root)
        scaling = scaler({graph.root: cotangent}) if scaler else None
        visited = by_node.keys() | (scaling.visited & above if scaling else ())
        with scaling.following() if scaling else nullcontext():
            visit_gradients(cotangent, graph, visited, partial(note, scaling), retain_graph=True)
    return passes


def _profile(grad: Tensor) -> Profile:
    size = torch.atleast_1d(nodes.dense(grad).abs())
    parts = []
    while size.dim() > 1:
        parts.append(size.flatten(1).amax(1))
        size = size.amax(0)
    return [part.cpu() for part in [*parts, size]]


def _layout(shape: Shape, runs: Sequence[Sequence[Profile | None]], table: Tensor) -> Layout | None:
    """``runs`` has each pass's profile: first the real ones, then any with stand-ins."""
    shape, samples = shape or (1,), table.shape[1]
    dtype = next((p[0].dtype for run in runs for p in run if p is not None), None)
    irregular = None
    for dim, length in enumerate(shape):
        zeros = torch.zeros(length, dtype=dtype, device="cpu")
        real, *stand_ins = (
            torch.stack([zeros if p is None else p[dim] for p in run]) for run in runs
        )
        owners = _owners_despite_nan(real, stand_ins, table) if stand_ins else _owners(real, table)
        if owners is None:
            continue
        # A slice without a gradient stays nobody's: a rule would multiply its zeros by the inputs
        # there, which may be another sample's NaN.
        index = torch.arange(length, device="cpu")
        for run in range(length // samples, 0, -1):
            if length % (run * samples) == 0 and (owners == index // run % samples).all():
                return Layout.along(shape, dim, samples, run)
        if irregular is None:
            block = Layout.along(shape, dim, length).block if length > 1 else 1
            irregular = Layout(block, length, Owners(np.array(owners.tolist())))
    return irregular


def _owners_despite_nan(real: Tensor, stand_ins: Sequence[Tensor], table: Tensor) -> Tensor | None:
    """The same, with stand-ins deciding the slices whose real gradient is not finite.

    A stand-in can hide its sample, by giving it no slope. So such a slice goes only to a sample
    whose gradient changes with the stand-in, which shows that it has a NaN or inf of its own.
    """
    spoilt = ~real.isfinite().all(0)
    first, second = (torch.where(spoilt, sizes, real) for sizes in stand_ins)
    owners = _owners(first, table)
    if owners is None or not torch.equal(first != 0, second != 0):
        return None
    changed = ((first != second) | ~first.isfinite()).any(0)
    return owners if torch.isin(owners[spoilt], owners[changed]).all() else None


def _owners(sizes: Tensor, table: Tensor) -> Tensor | None:
    """Each slice's sample, from its largest magnitude in each pass: ``[passes, slices]``."""
    rounding, stacked = torch.finfo(sizes.dtype).eps ** 0.5, widened(sizes)
    present, largest = stacked != 0, stacked.amax(0)
    # A backward function that rescales by the whole batch gives a slice another size in each pass.
    if (present & (largest - stacked > rounding * largest)).any():
        return None
    powers = 2 ** torch.arange(len(table), device="cpu")
    known, samples = (powers @ table.long()).sort()
    seen = powers @ present.long()
    place = torch.searchsorted(known, seen).clamp(max=len(known) - 1)
    if ((known[place] != seen) & (seen != 0)).any():
        return None
    return torch.where(seen == 0, NOBODY, samples[place])
