"""Products, convolution, pooling, normalisation, attention and recurrence."""

from eachgrad.graph import nodes
from eachgrad.graph.derive import INTERACTS, SHARED, UNKNOWN, NodeStep, Verdict, derives

# The dimensions of each input, then of the output. A star is an added, broadcast term.
PRODUCTS = {
    "Mm": "ik kj ij",
    "Addmm": "* ik kj ij",
    "SparseAddmm": "* ik kj ij",
    "Bmm": "bik bkj bij",
    "Baddbmm": "* bik bkj bij",
    "Mv": "ik k i",
    "Addmv": "* ik k i",
}


def first_factor(node: nodes.Node) -> str:
    """The name under which a product of two matrices saves the left one."""
    return "self" if nodes.operation(node) == "Mm" else "mat1"


def follows_sparse_matrix(step: NodeStep) -> bool:
    is_right_factor = step.slot == len(step.node.next_functions) - 1
    return is_right_factor and nodes.saves_sparse(step.node, first_factor(step.node))


@derives(*PRODUCTS)
def product(step: NodeStep) -> Verdict:
    *inputs, output = PRODUCTS[nodes.operation(step.node)].split()
    if inputs[step.slot] == "*":
        return step.broadcast()
    dim = inputs[step.slot].find(output[step.dim])
    if dim < 0 and inputs[step.slot] == "kj" and follows_sparse_matrix(step):
        return UNKNOWN  # A batch of graphs has one adjacency matrix, with a block for each.
    if dim < 0 and _attends_within_a_record(step):
        return UNKNOWN
    return SHARED if dim < 0 else step.to(dim)


def _attends_within_a_record(step: NodeStep) -> bool:
    """As where a loop over the records keeps each one's last token. No stranger's NaN is there."""
    if step.layout.sole is None or nodes.operation(step.node) != "Bmm":
        return False
    return bool(step.saved("self" if step.slot else "mat2").isfinite().all())


@derives("GroupedMm")
def product_by_expert(step: NodeStep) -> Verdict:
    """Runs of the rows of a matrix, each times its own of a stack of matrices."""
    if step.dim != 0 or len(step.shape) != 2 or len(step.setting("mat2_sym_sizes")) != 3:
        return UNKNOWN
    return SHARED if step.slot else step.to(0)


@derives("Convolution")
def convolution(step: NodeStep) -> Verdict:
    if step.dim == 0:
        return step.to(0) if step.slot == 0 else SHARED
    # StyleGAN2 folds the batch into the groups, and gives each sample a weight of its own.
    channels, run = step.shape[1], step.axis[1]
    if step.dim != 1 or run % (channels // step.setting("groups")):
        return UNKNOWN
    dim = 1 if step.slot == 0 else 0
    return step.placed(dim, run * step.input_shape[dim] // channels)


@derives("ConvolutionBackward")
def convolution_input_gradient(step: NodeStep) -> Verdict:
    """The inputs are the output's gradient, the input and the weight."""
    if step.output != 0 or step.dim != 0:
        return UNKNOWN
    return SHARED if step.slot == 2 else step.to(0)


def _spatial(rank: int, *operations: str) -> None:
    names = [f"{name}{suffix}" for name in operations for suffix in ("", "Backward")]
    derives(*names)(lambda step: step.unless(step.dim >= len(step.shape) - rank))


for _rank, _linear in [(1, "Linear1D"), (2, "Bilinear2D"), (3, "Trilinear3D")]:
    _spatial(_rank, f"Upsample{_linear}", f"MaxPool{_rank}DWithIndices")
    _kinds = """
        AvgPool AdaptiveAvgPool MaxPool AdaptiveMaxPool FractionalMaxPool MaxUnpool
        ReflectionPad ReplicationPad UpsampleNearest UpsampleNearestExact
    """
    _spatial(_rank, *(f"{kind}{_rank}D" for kind in _kinds.split()))
_spatial(2, "UpsampleBicubic2D", "UpsampleBicubic2DAa", "UpsampleBilinear2DAa")
_spatial(3, "PixelShuffle", "PixelUnshuffle")


@derives("Im2Col Col2Im")
def image_patches(step: NodeStep) -> Verdict:
    batched = max(len(step.shape), len(step.input_shape)) == 4
    return step.unless(step.dim != 0 or not batched)


@derives("GridSampler2D GridSampler3D CudnnGridSampler AffineGridGenerator ChannelShuffle")
def batch_first(step: NodeStep) -> Verdict:
    return step.unless(step.dim != 0)


@derives("NativeGroupNorm")
def group_norm(step: NodeStep) -> Verdict:
    """A gradient penalty also uses the statistics, which are ``[batch, groups]``."""
    if step.dim != 0:
        return UNKNOWN
    return step.to(0) if step.slot == 0 else SHARED


@derives("NativeLayerNorm FusedRmsNorm NativeLayerNormBackward")
def layer_norm(step: NodeStep) -> Verdict:
    if step.output != 0 or step.dim >= len(step.shape) - len(step.setting("normalized_shape")):
        return UNKNOWN
    return step.broadcast()


BATCH_NORMS = "NativeBatchNorm NativeBatchNormLegit CudnnBatchNorm MiopenBatchNorm"


@derives(BATCH_NORMS)
def batch_norm(step: NodeStep) -> Verdict:
    if step.dim == 1:  # InstanceNorm folds the batch into the channels.
        return step.to(1 if step.slot == 0 else 0)
    if step.slot != 0:
        return SHARED
    return INTERACTS if step.setting("training") else step.layout


@derives(
    "ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention",
    "ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention",
)
def attention(step: NodeStep) -> Verdict:
    """Queries, keys, values and the mask are ``[batch, heads, positions, ...]``."""
    if step.output != 0 or step.dim > 1:
        return UNKNOWN
    return step.broadcast() if step.slot > 2 or step.dim == 0 else step.to(1)


@derives("MkldnnRnnLayer")
def fused_lstm(step: NodeStep) -> Verdict:
    """Sequences are ``[T, batch, features]`` and states ``[batch, features]``."""
    if step.dim != len(step.shape) - 2:
        return UNKNOWN
    return SHARED if 1 <= step.slot <= 4 else step.to(len(step.input_shape) - 2)


@derives("ThnnFusedLstmCell ThnnFusedGruCell")
def fused_cell(step: NodeStep) -> Verdict:
    return step.broadcast() if step.dim == 0 else UNKNOWN
