"""Keeping float16 gradients in range, each sample's on its own.

One loss scale cannot suit every record and every layer, and trying another would wait for the
device. So before each operation that may change a float16 gradient's size, every sample's part is
multiplied by the power of two that brings it to the middle of the range. That rounds nothing. The
true gradient is what travels, times the sample's *unit*.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from math import prod
from typing import TypeAlias

import torch
from torch import Tensor

from eachgrad.graph import nodes
from eachgrad.graph.derive import is_declared
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Grads, Node
from eachgrad.graph.walk import Graph, is_collective
from eachgrad.precision import widened

_NARROW = (torch.float16, torch.complex32)
_SMALLEST_UNIT = 2.0**-80  # Also that of a gradient of zeros.
_EXPONENT_BITS = 0x7F800000  # Of a float32.
_LARGEST_LENGTH = 2.0**14
_LARGEST_SUM = 2.0**11  # Leaves room for the activation that each term is multiplied by.
_TRIAL_SIZES, _TOLERANCE = (1.0, 2.0**5, 2.0**10), 0.05

_KEEP_SIZE = frozenset(
    """
    Add Alias AsStrided Cat Clone ConstantPadNd Flip Gelu LeakyRelu MaskedFill NativeDropout Neg
    Permute Relu ReshapeAlias Roll Select Silu Slice Split SplitWithSizes Squeeze Stack Sub Sum T
    ToCopy Transpose Unbind UnsafeSplit UnsafeView Unsqueeze View
    """.split()  # noqa: SIM905
)
_STEEP = frozenset({"Div", "Exp", "Log", "Log10", "Log1P", "Log2", "Sqrt"})
_AVERAGES = frozenset({"Mean", "AvgPool2D", "AvgPool3D", "AdaptiveAvgPool2D", "AdaptiveAvgPool3D"})


def is_narrow(edge: Edge) -> bool:
    return nodes.metadata(edge).dtype in _NARROW


def _has_any_gain(node: Node, edges: Sequence[Edge]) -> bool:
    """Whether the node may take a gradient out of range in one step, as ``x * 1e-8`` does."""
    operation = nodes.operation(node)
    has_constant = sum(child is not None for child, _ in node.next_functions) == 1
    if operation in _STEEP or (operation == "Mul" and has_constant):
        return True
    is_plain = operation in _KEEP_SIZE or operation in _AVERAGES or nodes.is_custom(node)
    return not (is_plain or operation == "CopySlices" or any(map(is_narrow, edges)))


def nonlinear_functions(graph: Graph) -> set[Node]:
    """The custom Functions whose backward heeds a gradient's size, as one that clamps it does.

    Only those that will be probed are tried. ``sample_dims`` promises a linear backward.
    """
    custom = filter(nodes.is_custom, graph.order if graph.has_float16 else ())
    unknown = (node for node in custom if not (is_declared(node) or is_collective(node)))
    return {node for node in unknown if graph.inputs[node] and not _is_linear(node, graph)}


def _is_linear(node: Node, graph: Graph) -> bool:
    generator, grads = torch.Generator().manual_seed(0), dict[int, Tensor]()
    for edge in graph.edges(node):
        values = torch.randn(graph.shapes[edge], generator=generator, device="cpu")
        grads[edge[1]] = values.to(nodes.zeros(edge))

    def results(size: float) -> Tensor:
        given = [grads[k] * size if k in grads else None for k in range(nodes.output_count(node))]
        found = (grad for grad in nodes.call(node, given) if grad is not None)
        return (
            torch.stack(
                [torch.zeros((), device="cpu"), *(widened(g).abs().sum().cpu() for g in found)]
            )
            / size
        )

    found = torch.stack(list(map(results, _TRIAL_SIZES)))
    differ = (found - found[0]).abs() > _TOLERANCE * found[0]
    return not (differ & found.isfinite()).any()  # Overflow shows nothing.


class Scaling:
    """The units of one backward pass over the edges in ``layouts``, which are in the pass's order.

    A gradient arrives at ``entries`` from outside at its true size, and so at ``unscaled`` nodes.
    """

    def __init__(
        self,
        inputs: Mapping[Node, Mapping[int, Edge]],
        layouts: Mapping[Edge, Layout],
        count: int,
        entries: Mapping[Edge, Tensor],
        ends: Collection[Edge] = (),
        *,
        unscaled: Collection[Node],
    ) -> None:
        self._inputs = {node: inputs[node] for node, _ in layouts}
        self._layouts, self._count, self._ends = layouts, count, ends
        self._lengths: dict[Node, float] = {}  # What a sample's gradient is brought to, and where.
        self._joins: set[Node] = {node for node, _ in (*entries, *ends)}  # Several units arrive.
        # The node that chose the units of what a node receives, and of what it sends. None is one.
        self._sources: dict[Node, tuple[Node, Node]] = {}
        self._units: dict[Node, Tensor] = {}
        self._redone: set[Node] = set()  # Their results are worked out again, in float32.
        self._saved = nodes.Saved()
        self.sums = dict(entries)
        """What has arrived at a join, at its true size. It stays for ``ends``."""
        edges, arriving = defaultdict(list), defaultdict[Node, set[Node]](set)
        for edge in layouts:
            edges[edge[0]].append(edge)
        for node, children in self._inputs.items():
            if len(arriving[node]) > 1 or node in unscaled:
                self._joins.add(node)
            source = None if node in self._joins else next(iter(arriving[node]), None)
            if children and node not in unscaled and (length := self._length(node, edges[node])):
                self._lengths[node] = length
            owned = [edge for edge in children.values() if edge in layouts and is_narrow(edge)]
            if owned and _has_any_gain(node, edges[node]):
                self._redone.add(node)
                self._joins.update(child for child, _ in owned)
            self._sources[node] = source, node if node in self._lengths else source
            for child, _ in children.values():
                arriving[child].add(self._sources[node][1])

    @property
    def visited(self) -> set[Node]:
        """Those whose gradients must go through ``rescaled`` before they run."""
        return self._joins.union(self._lengths, self._redone)

    def units(self, node: Node) -> Tensor | None:
        """Of the gradients that ``rescaled`` has given the node: [N], or None for ones."""
        return self._units.get(self._sources[node][1])

    @contextmanager
    def following(self) -> Iterator[set[int]]:
        """Add up what is sent to the joins. Yields the numbers of the hooks that do."""
        senders = {
            n for n, to in self._inputs.items() if any(e[0] in self._joins for e in to.values())
        }
        senders -= self._redone
        with ExitStack() as hooks:
            handles = [node.register_hook(partial(self._send, node)) for node in senders]
            yield {hooks.enter_context(handle).id for handle in handles}

    def rescaled(self, node: Node, grads: Grads) -> Grads:
        edges = [(node, k) for k in range(len(grads))]
        units, found = self._units.get(self._sources[node][0]), list(grads)
        if node in self._joins:  # Autograd's own sum has mixed the units.
            found = [self.sums.get(e) if e in self._ends else self.sums.pop(e, None) for e in edges]
        given = {
            e: g for e, g in zip(edges, found, strict=True) if g is not None and e in self._layouts
        }
        if node in self._lengths and given:
            self._units[node] = self._chosen(node, given, units)
            factors = self._units[node].reciprocal() if units is None else units / self._units[node]
            for edge, grad in given.items():
                found[edge[1]] = self.times(edge, grad, factors, nodes.metadata(edge).dtype)
        elif node in self._joins:
            for edge, grad in given.items():
                found[edge[1]] = grad.to(nodes.metadata(edge).dtype)
        if node in self._redone and given:
            results = self._saved.call(node, [g if g is None else widened(g) for g in found])
            self._send(node, results, found)
        return tuple(found)

    def times(self, edge: Edge, grad: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
        """Each sample's part of ``grad`` times its factor, in ``dtype``."""
        layout, dense = self._layouts[edge], nodes.dense(grad)
        sizes, run = layout.extent(tuple(nodes.metadata(edge).shape))
        factors = factors.to(grad.device)
        if layout.owners is not None:
            factors = factors[layout.owners.on(grad.device)]
        if len(factors) < prod(sizes):
            factors = factors[:, None].expand(prod(sizes) // (len(factors) * run), -1, run)
        product = torch.mul(dense, factors.reshape(sizes), out=torch.empty_like(dense, dtype=dtype))
        return product if grad.layout is torch.strided else product.sparse_mask(grad)

    def _send(self, node: Node, grads: Grads, _: Grads) -> None:
        units = self.units(node)
        for slot, edge in self._inputs[node].items():
            if edge[0] in self._joins and (grad := grads[slot]) is not None:
                like = nodes.metadata(edge)
                wide = torch.promote_types(like.dtype, torch.float32)
                if list(grad.shape) != like.shape:
                    grad = grad.sum_to_size(like.shape)
                grad = grad.to(wide) if units is None else self.times(edge, grad, units, wide)
                self.sums[edge] = self.sums[edge] + grad if edge in self.sums else grad

    def _chosen(self, node: Node, grads: Mapping[Edge, Tensor], units: Tensor | None) -> Tensor:
        """The powers of two that bring the gradients to the node's length, or up to twice that."""
        length = self._lengths[node]
        grads = {
            e: g.to(torch.complex64) if g.dtype == torch.complex32 else g for e, g in grads.items()
        }
        # A NaN may yet be masked out, so it must spoil nothing: it counts as zero where a gradient
        # is first scaled, and further on it leaves the unit as it is.
        if units is None:
            grads = {edge: nodes.dense(grad).nan_to_num(0, 0, 0) for edge, grad in grads.items()}
        sizes = reduce(torch.maximum, (self._norms(edge, grad) for edge, grad in grads.items()))
        sizes = sizes.nan_to_num_(length, length)
        sizes = (sizes if units is None else sizes.mul_(units.to(sizes))).div_(length)
        bits = sizes.clamp_(_SMALLEST_UNIT, 1 / _SMALLEST_UNIT).view(torch.int32)
        return bits.bitwise_and_(_EXPONENT_BITS).view(torch.float32)

    def _norms(self, edge: Edge, grad: Tensor) -> Tensor:
        layout, wide = self._layouts[edge], torch.promote_types(grad.dtype, torch.float32)
        sizes, run = layout.extent(tuple(nodes.metadata(edge).shape))
        others = [dim for dim, size in enumerate(sizes) if size == 1]
        dense = nodes.dense(grad)
        norms: Tensor = torch.linalg.vector_norm(dense[..., None], dim=[*others, -1], dtype=wide)
        norms = norms.float().reshape(-1, layout.period, run)
        if norms.numel() > layout.period:
            norms = torch.linalg.vector_norm(norms, dim=(0, 2))
        if layout.owners is None:
            return norms.flatten()
        squares, owners = norms.new_zeros(1 + self._count), 1 + layout.owners.on(grad.device)
        return squares.index_add_(0, owners, norms.flatten().square())[1:].sqrt()

    def _values(self, edges: Sequence[Edge]) -> float:
        """About how many values of ``edges`` one sample has."""
        return sum(
            prod(nodes.metadata(edge).shape) / min(self._layouts[edge].period, self._count)
            for edge in edges
        )

    def _middle(self, edges: Sequence[Edge]) -> float:
        """A norm that leaves as much room above one large value as below many equal ones."""
        return float(self._values(edges) ** 0.25 / 2)

    def _length(self, node: Node, edges: Sequence[Edge]) -> float | None:
        """The norm to give each sample's gradient at ``node``, unless it may stay as it is."""
        operation = nodes.operation(node)
        narrow = list(filter(is_narrow, self._inputs[node].values()))
        # A join's sum is wide, and a custom Function may narrow whatever it is given.
        is_cast = (node in self._joins or nodes.is_custom(node)) and any(map(is_narrow, edges))
        if not narrow and not is_cast:
            return None
        length = self._middle(edges)
        size = sum(prod(nodes.metadata(edge).shape) for edge in edges)
        owned = [prod(nodes.metadata(edge).shape) for edge in narrow if edge in self._layouts]
        terms = size / min(owned, default=size)  # That an input's gradient adds up, on average.
        if operation in _AVERAGES:
            return min(length / terms, _LARGEST_LENGTH)
        is_sum = terms > 1 and operation not in ("Cat", "Stack", "ConstantPadNd")
        if operation in _KEEP_SIZE and all(map(is_narrow, edges)) and not (is_sum or is_cast):
            return None
        return float(min(length, _LARGEST_SUM / terms**0.5))


Scaler: TypeAlias = Callable[..., Scaling]
