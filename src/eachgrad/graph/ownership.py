"""Ownership for a whole graph: derived wherever that is possible, and probed elsewhere."""

from collections import defaultdict

from torch import Tensor

from eachgrad.graph import families, nodes  # noqa: F401  (families registers the derivations)
from eachgrad.graph.derive import INTERACTS, SHARED, UNKNOWN, Step, Verdict, derive
from eachgrad.graph.layout import Layout
from eachgrad.graph.nodes import Edge, Node
from eachgrad.graph.probe import codes, probe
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
        self._root, self._graph = root, graph
        self._probed: dict[Edge, Layout | None] = {}
        self._probe_nodes = _FIRST_PROBE_NODES
        self._arrivals: dict[Edge, list[tuple[Node, Verdict]]] = defaultdict(list)
        self.start = start or (
            Layout.along(tuple(root.shape), 0, len(root)) if len(root) > 1 else Layout(1, 1)
        )
        self._arrivals[graph.root].append((None, self.start))
        for position, node in enumerate(graph.order):
            self._settle(position, node)
        del self._root, self._arrivals, self._probed

    def _settle(self, position: int, node: Node) -> None:
        graph = self._graph
        layouts = {edge: self._layout(position, edge) for edge in graph.edges(node)}
        owned = {edge: layout for edge, layout in layouts.items() if layout is not None}
        if len(owned) < len(layouts):
            self.shared.add(node)
            for child in graph.inputs[node].values():
                self._arrivals[child].append((node, SHARED))
            return
        self.layouts.update(owned)
        for slot, child in graph.inputs[node].items():
            if child in graph.weights:
                continue
            for edge, layout in owned.items():
                step = Step(node, edge[1], layout, graph.shapes[edge], slot, graph.shapes[child])
                self._arrivals[child].append((node, derive(step)))

    def _layout(self, position: int, edge: Edge) -> Layout | None:
        if edge in self._graph.weights:
            return None
        arrivals = self._arrivals[edge]
        verdicts = {verdict for _, verdict in arrivals}
        if INTERACTS in verdicts and self.interaction is None:
            self.interaction = nodes.name(next(n for n, v in arrivals if v is INTERACTS))
        if SHARED in verdicts or INTERACTS in verdicts:
            return None
        if len(verdicts) == 1 and isinstance(only := arrivals[0][1], Layout):
            return only
        unknown = [node for node, verdict in arrivals if verdict is UNKNOWN]
        self.probed_below.update(map(nodes.name, unknown or [node for node, _ in arrivals]))
        if edge not in self._probed:
            self._probe_from(position)
        found = self._probed[edge]
        self.shares_activations |= found is None or found.owners is not None
        return found

    def _probe_from(self, position: int) -> None:
        graph = self._graph
        rest = (graph.edges(node) for node in graph.order[position:])
        candidates = [edges for edges in rest if not graph.weights.issuperset(edges)]
        edges = [edge for edges in candidates[: self._probe_nodes] for edge in edges]
        self._probed.update(probe(self._root, graph, edges, self.start))
        self._probe_nodes *= _PROBE_GROWTH
        self.probe_passes += len(codes(self.start.period))
