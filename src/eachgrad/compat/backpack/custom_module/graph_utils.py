from torch import fx, nn

__all__ = ["BackpackTracer"]


class BackpackTracer(fx.Tracer):
    """Shows each of this package's custom modules as one node. ``extend`` needs no tracing."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_ours = type(m).__module__.startswith(__package__)
        return is_ours or super().is_leaf_module(m, module_qualified_name)
