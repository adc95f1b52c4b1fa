"""Ownership for a whole graph: derived wherever that is possible, and probed elsewhere."""

from functools import partial
from itertools import islice

from torch import Tensor

from eachgrad.graph import families, nodes  # noqa: F401  (families registers the derivations)
from eachgrad.graph.claims import Claims
from eachgrad.graph.derive import INTERACTS, SHARED, UNKNOWN, NodeStep, Routed, derive
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Node
from eachgrad.graph.probe import codes, probe
from eachgrad.graph.scaling import Scaling, nonlinear_functions
from eachgrad.graph.walk import Graph

# An unknown node is often in the loss, where a short probe is cheap. Each further one is longer.
_FIRST_PROBE_NODES = 16
_PROBE_GROWTH = 16


class Ownership:
    """Splits the graph into nodes whose gradients belong to samples, and the shared region below.

    ``root`` has the samples on dimension 0, unless ``start`` says where.
    """

    def __init__(self, root: Tensor, graph: Graph, start: Layout | None = None) -> None:
        self.layouts: dict[Edge, Layout] = {}  # For the edges of nodes outside the shared region.
        self.shared: set[Node] = set()
        self.probed_below: set[str] = set()  # The nodes that no derivation covered.
        self.probe_passes = 0
        self.shares_activations = False  # Whether the shared region may hold samples' values.
        self.interaction: str | None = None  # A node in which one sample affects another.
        self.nonlinear = nonlinear_functions(graph)  # Float16 scaling must pass these by.
        self._root, self._graph = root, graph
        self._probed: dict[Edge, Layout | None] = {}
        self._probe_nodes = _FIRST_PROBE_NODES
        self._claims: dict[Edge, Claims] = {}
        self._reader = nodes.Saved()
        self.start = start or (
            Layout.along(tuple(root.shape), 0, len(root)) if len(root) > 1 else Layout(1, 1)
        )
        if graph.order:
            self._claim(graph.root, None, self.start)
        for position, node in enumerate(graph.order):
            self._settle(position, node)
        del self._root, self._claims, self._probed, self._reader

    def _settle(self, position: int, node: Node) -> None:
        graph = self._graph
        layouts = {edge: self._layout(position, edge) for edge in graph.edges(node)}
        owned = {edge: layout for edge, layout in layouts.items() if layout is not None}
        if len(owned) < len(layouts):
            self.shared.add(node)
            for child in graph.inputs[node].values():
                self._claim(child, node, SHARED)
            return
        self.layouts.update(owned)
        memo: dict[object, object] = {}
        for slot, child in graph.inputs[node].items():
            if child in graph.weights:
                continue
            for edge, layout in owned.items():
                ends = edge[1], layout, graph.shapes[edge], slot, graph.shapes[child]
                step = NodeStep(node, *ends, self.start.period, self._reader, memo)
                self._claim(child, node, derive(step))

    def _claim(self, edge: Edge, node: Node, verdict: Routed) -> None:
        if edge not in self._claims:
            self._claims[edge] = Claims(self._graph.shapes[edge], self.start.period)
        self._claims[edge].add(node, verdict)

    def _layout(self, position: int, edge: Edge) -> Layout | None:
        if edge in self._graph.weights:
            return None
        claims = self._claims.pop(edge)
        if (derived := claims.layout()) is not None:
            return derived
        if INTERACTS in claims.mixed and self.interaction is None:
            self.interaction = nodes.name(claims.mixed[INTERACTS][0])
        if SHARED in claims.mixed or INTERACTS in claims.mixed:
            return None
        self.probed_below.update(map(nodes.name, claims.mixed.get(UNKNOWN, claims.uses)))
        if edge not in self._probed:
            self.probe_from(position)
        found = self._probed[edge]
        self.shares_activations |= found is None or found.owners is not None
        return found

    def probe_from(self, position: int) -> None:
        graph = self._graph
        rest = (graph.edges(node) for node in graph.order[position:])
        candidates = (edges for edges in rest if not graph.weights.issuperset(edges))
        # Below the first node no gradient could be kept in range, and underflow reads as nobody's.
        window, scaler = self._probe_nodes, None
        if graph.has_float16:
            known = graph.inputs, self.layouts, self.start.period
            window, scaler = 1, partial(Scaling, *known, unscaled=self.nonlinear)
        edges = [
            edge for edges in islice(candidates, min(window, len(graph.order))) for edge in edges
        ]
        self._probed.update(probe(self._root, graph, edges, self.start, scaler))
        self._probe_nodes *= _PROBE_GROWTH
        self.probe_passes += len(codes(self.start.period))
