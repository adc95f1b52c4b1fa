"""Views, slices and joins."""

from eachgrad.graph import nodes
from eachgrad.graph.derive import SHARED, UNKNOWN, Step, Verdict, derives


@derives("View UnsafeView ReshapeAlias ReshapeCopy Squeeze Unsqueeze")
def reshape(step: Step) -> Verdict:
    return step.layout


@derives("T")
def matrix_transpose(step: Step) -> Verdict:
    return step.to(len(step.shape) - 1 - step.dim)


@derives("Transpose")
def transpose(step: Step) -> Verdict:
    (first,), (second,) = step.dims("dim0"), step.dims("dim1")
    return step.to({first: second, second: first}.get(step.dim, step.dim))


@derives("Permute")
def permute(step: Step) -> Verdict:
    return step.to(step.setting("dims")[step.dim] % len(step.shape))


@derives("Select Unbind")
def drop_dimension(step: Step) -> Verdict:
    (dropped,) = step.dims("dim")
    return step.to(step.dim + (step.dim >= dropped))


@derives("Stack SelectBackward")
def add_dimension(step: Step) -> Verdict:
    (added,) = step.dims("dim", len(step.shape))
    return UNKNOWN if added == step.dim else step.to(step.dim - (step.dim > added))


def _whole_batches(step: Step, start: int) -> Verdict:
    """Along the samples, a piece that starts and ends with a whole batch keeps the layout."""
    aligned = start % step.cycle == 0 and step.input_shape[step.dim] % step.cycle == 0
    return step.placed(step.dim) if aligned else UNKNOWN


@derives("Slice")
def slice_(step: Step) -> Verdict:
    if step.dim not in step.dims("dim"):
        return step.to(step.dim)
    start = slice(step.setting("start"), None).indices(step.input_shape[step.dim])[0]
    return _whole_batches(step, start) if step.setting("step") == 1 else UNKNOWN


@derives("Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes")
def split(step: Step) -> Verdict:
    if step.dim not in step.dims("dim"):
        return step.to(step.dim)
    earlier = (nodes.metadata((step.node, output)) for output in range(step.output))
    return _whole_batches(step, sum(piece.shape[step.dim] for piece in earlier))


@derives("Cat")
def cat(step: Step) -> Verdict:
    if step.dim not in step.dims("dim"):
        return step.to(step.dim)
    earlier = step.node.next_functions[: step.slot]
    if any(child is None for child, _ in earlier):
        return UNKNOWN  # The graph keeps no size for a piece that needs no gradient.
    shapes = [nodes.metadata(edge).shape for edge in earlier]
    return _whole_batches(step, sum(shape[step.dim] for shape in shapes if 0 not in shape))


@derives("Repeat")
def repeat(step: Step) -> Verdict:
    dim = step.dim - len(step.shape) + len(step.input_shape)
    if dim < 0 or step.axis[1] % step.input_shape[dim] == 0:
        return SHARED
    return step.placed(dim) if step.input_shape[dim] % step.cycle == 0 else UNKNOWN


@derives("Flip Roll")
def reorder(step: Step) -> Verdict:
    return step.unless(step.dim in step.dims("dims"))


@derives("Unfold")
def sliding_windows(step: Step) -> Verdict:
    return step.unless(step.dim in step.dims("dimension"))


@derives("Diagonal")
def diagonal(step: Step) -> Verdict:
    taken = step.dims("dim1") | step.dims("dim2")
    others = [dim for dim in range(len(step.input_shape)) if dim not in taken]
    return step.to(others[step.dim]) if step.dim < len(others) else UNKNOWN


@derives("ViewAsReal ViewAsComplex")
def complex_view(step: Step) -> Verdict:
    return step.to(step.dim)


@derives("ConstantPadNd")
def pad(step: Step) -> Verdict:
    from_the_end = len(step.shape) - 1 - step.dim
    return step.unless(any(step.setting("pad")[2 * from_the_end : 2 * from_the_end + 2]))
