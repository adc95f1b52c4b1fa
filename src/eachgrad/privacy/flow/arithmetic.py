"""Rules for operators that compute. They go by shapes, so no value can hide a dependence."""

import numpy as np

from eachgrad.privacy.flow.marks import (
    Marks,
    along,
    expanded,
    fitted,
    joined,
    joined_except,
    joined_over,
    mixed,
    public,
    with_rank,
)
from eachgrad.privacy.flow.operation import Operation, rule


@rule(
    """_to_copy clone complex polar floor_divide masked_fill tril triu native_dropout bernoulli
    normal poisson binomial _standard_gamma rrelu_with_noise _prelu_kernel log_sigmoid_forward
    hardswish hardtanh gelu mish elu celu leaky_relu softplus threshold _conj_physical
    hardswish_backward hardtanh_backward hardsigmoid_backward mish_backward elu_backward
    leaky_relu_backward softplus_backward log_sigmoid_backward native_dropout_backward
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits mse_loss_backward smooth_l1_loss_backward huber_loss_backward
    soft_margin_loss_backward binary_cross_entropy_backward"""
)
def pointwise(op: Operation) -> Marks:
    """A loss that is reduced has one element, which gets the join of all."""
    return joined(op.marked.values())


@rule("histc histogram nonzero_static embedding_renorm")
def pooling_everything(op: Operation) -> Marks:
    return joined(joined_over(marks).reshape(()) for marks in op.marked.values())


@rule("copy fill")
def overwriting(op: Operation) -> Marks:
    return op.marks(op[1])


def _dims(op: Operation) -> list[int] | None:
    dims = op["dim"]
    return [dims] if isinstance(dims, int) else dims or None


@rule(
    """sum nansum mean prod amax amin max min aminmax argmax argmin any all var std var_mean
    std_mean logsumexp linalg_vector_norm norm median nanmedian mode kthvalue count_nonzero
    _is_all_true _is_any_true dot vdot"""
)
def reduction(op: Operation) -> Marks:
    dims = _dims(op)
    marks = joined_over(pointwise(op), dims)
    if dims is None or marks.ndim == op.outputs[0].ndim:
        return marks
    return marks.squeeze(tuple(dims))


@rule(
    """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum
    cumprod logcumsumexp cummax cummin topk glu _fft_r2c _fft_c2c _fft_c2r"""
)
def along_dimensions(op: Operation) -> Marks:
    return joined_over(pointwise(op), _dims(op))


@rule("multinomial _sample_dirichlet")
def along_last_dimension(op: Operation) -> Marks:
    return joined_over(pointwise(op), [-1])


@rule("bucketize searchsorted")
def searching(op: Operation) -> Marks:
    edges = op["boundaries"] if op.operator.name == "bucketize" else op["sorted_sequence"]
    return op.marks(op["self"]) | joined_over(op.marks(edges) | op.marks(op["sorter"]), [-1])


@rule("mm bmm _int_mm addmm baddbmm _addmm_activation mv addmv")
def product(op: Operation) -> Marks:
    adds = "add" in op.operator.name
    left, right = op[int(adds)], op[int(adds) + 1]
    marks = joined_over(op.marks(left), [-1])
    if right.ndim == 1:
        marks = marks[..., 0]
    if op.is_marked(right):
        marks = marks | joined_over(op.marks(right), [max(0, right.ndim - 2)])
    return marks | op.marks(op[0]) if adds and op.is_marked(op[0]) else marks


@rule("_grouped_mm")
def product_with_experts(op: Operation) -> Marks | None:
    rows_choose_experts = op[0].ndim == 2 and op[1].ndim == 3 and not op.is_marked(op[1])
    return joined_over(op.marks(op[0]), [1]) if rows_choose_experts else None


@rule("convolution _convolution", coarse=True)
def convolution(op: Operation) -> Marks:
    """Modulated convolutions put the records in the groups."""
    x, weight, groups, output = op[0], op[1], op["groups"], op.outputs[0]

    def by_output_channel(marks: Marks) -> Marks:
        if marks.shape[1] == 1:
            return marks
        by_group = joined_over(marks.reshape(len(marks), groups, -1), [2])
        return by_group[:, :, 0].repeat(output.shape[1] // groups, 1)

    marks = by_output_channel(with_rank(joined_except(op.marks(x), 0, 1), 2))
    if op.is_marked(weight):
        filters = joined_except(op.marks(weight), 0).reshape(1, -1)
        marks = marks | (by_output_channel(filters) if op["transposed"] else filters)
    return with_rank(marks | op.marks(op[2]), output.ndim)


@rule(  # Where a maximum lies is hard to move, so measuring could not be trusted to refine these.
    """max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward
    fractional_max_pool3d_backward"""
)
@rule(
    """native_group_norm tuned_group_norm max_pool2d_with_indices max_pool3d_with_indices
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d
    adaptive_max_pool3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_bilinear2d_aa reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d grid_sampler_2d grid_sampler_3d""",
    coarse=True,
)
def within_rows(op: Operation) -> list[Marks]:
    """Dimension 0 is a batch. Smaller arguments, such as a scale, serve every row."""
    rank = op[0].ndim
    if rank <= _spatial_rank(op.operator.name):
        return [pooling_everything(op)] * len(op.outputs)
    rows = joined(
        (joined_except(marks, 0) if marks.ndim == rank else joined_over(marks)).reshape(-1)
        for marks in op.marked.values()
    )
    return [along(rows, 0, out.ndim) if out.ndim else joined_over(rows) for out in op.outputs]


@rule(
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""",
    coarse=True,
)
def attention(op: Operation) -> list[Marks]:
    """A GPU's kernels also return dropout's seed, which has no rows and depends on no record."""
    pairs = zip(within_rows(op), op.outputs, strict=True)
    return [marks if out.ndim > 1 else public(out.ndim) for marks, out in pairs]


def _spatial_rank(name: str) -> int:
    return next((rank for rank in (1, 2, 3) if f"{rank}d" in name), 1)


@rule("native_layer_norm _fused_rms_norm")
def layer_norm(op: Operation) -> Marks:
    return joined_over(pointwise(op), range(-len(op["normalized_shape"]), 0))


@rule("native_batch_norm cudnn_batch_norm miopen_batch_norm")
def batch_norm(op: Operation) -> list[Marks]:
    """InstanceNorm runs as this too, with its records in the channels."""
    x, marks = op[0], op.marks(op[0])
    vectors = [op.marks(op[name]) for name in ("weight", "bias", "running_mean", "running_var")]
    channels = along(joined(vectors), 1, x.ndim)
    if op["training"]:
        marks = channels = joined_except(marks, 1) | channels
    statistics = [channels.reshape(-1)] * (len(op.outputs) - 1)
    return [marks | channels, *statistics]


@rule("mkldnn_rnn_layer")
def recurrent_layer(op: Operation) -> list[Marks] | None:
    if any(op.is_marked(weight) for weight in op.args[1:5]):
        return None
    states = joined_except(op.marks(op["hx_"]) | op.marks(op["cx_"]), 0)
    rows = joined_except(op.marks(op[0]), 1).reshape(-1, 1) | states.reshape(-1, 1)
    return [rows[None], rows, rows, joined_over(rows)][: len(op.outputs)]


@rule("_cudnn_rnn")
def recurrent_layers(op: Operation) -> list[Marks] | None:
    """The results are the sequence, two last states, cuDNN's reserve and the flat weights."""
    if any(map(op.is_marked, [*op["weight"], op["weight_buf"]])):
        return None
    x, sizes = op[0], op["batch_sizes"]
    dim = 0 if sizes or op["batch_first"] else 1
    sequences = joined_except(op.marks(op["hx"]) | op.marks(op["cx"]), 1).reshape(-1)
    rows = joined_except(op.marks(x), dim).reshape(-1)
    if sizes:  # Each step has a row for each sequence that reaches it.
        of_row = np.concatenate([np.arange(size) for size in sizes])
        sequences = expanded(sequences, sizes, [0])
        np.bitwise_or.at(sequences, of_row, rows)
        rows = sequences[of_row]
    else:
        rows = sequences = sequences | rows
    states = along(sequences, 1, 3)
    return [along(rows, dim, x.ndim), states, states, joined_over(rows), public(1)]


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def recurrent_cell(op: Operation) -> Marks:
    return joined(joined_over(marks, [-1]) for marks in op.marked.values())


@rule("linear")
def linear(op: Operation) -> Marks | None:
    """MPS does not break it up."""
    if op.is_marked(op["weight"]) or op.is_marked(op["bias"]):
        return None
    return with_rank(joined_over(op.marks(op[0]), [-1]), op.outputs[0].ndim)


@rule(
    """multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward
    multilabel_margin_loss_backward"""
)
def margin_loss(op: Operation) -> list[Marks] | None:
    if op["self"].ndim < 2 or op.is_marked(op["weight"]):
        return None
    rows = joined(joined_except(marks, 0).reshape(-1) for marks in op.marked.values())
    return [along(rows, 0, out.ndim) if out.ndim else rows for out in op.outputs]


@rule("_ctc_loss _ctc_loss_backward _cudnn_ctc_loss")
def connectionist_temporal_classification(op: Operation) -> list[Marks]:
    """Targets that lie end to end are told apart by their lengths, and add no records."""
    scores, targets = op["log_probs"], op["targets"]
    rows = joined_except(op.marks(scores), 1).reshape(-1)
    for name, value in op.arguments.items():
        if op.is_marked(value) and name != "log_probs":
            marks = joined_except(op.marks(value), 0).reshape(-1)
            is_end_to_end = value is targets and targets.ndim == 1
            rows = rows | (joined_over(marks * mixed(marks)) if is_end_to_end else marks)
    dims = {"_ctc_loss": (0, 0), "_ctc_loss_backward": (1,), "_cudnn_ctc_loss": (0, 1)}
    pairs = zip(dims[op.operator.name], op.outputs, strict=True)
    return [along(rows, dim, output.ndim) for dim, output in pairs]


def _is_mean(op: Operation) -> bool:
    return bool(op["reduction"] == 1)


@rule("nll_loss_forward nll_loss2d_forward")
def negative_log_likelihood(op: Operation) -> list[Marks]:
    classes = min(1, op[0].ndim - 1)
    labels = op.marks(op["target"]) | joined_over(op.marks(op["weight"])).reshape(())
    return [joined_over(op.marks(op[0]), [classes]).squeeze(classes) | labels, np.asarray(labels)]


@rule("nll_loss_backward nll_loss2d_backward")
def negative_log_likelihood_backward(op: Operation) -> Marks:
    parts = [
        op.marks(op[0]),
        op.marks(op["target"]),
        joined_over(op.marks(op["weight"])).reshape(()),
    ]
    parts += [op.marks(op["total_weight"])] if _is_mean(op) else []
    return np.expand_dims(fitted(joined(parts), op["target"].shape), min(1, op["target"].ndim))


@rule("_embedding_bag _embedding_bag_forward_only", reads_values=True)
def bags(op: Operation) -> list[Marks] | None:
    if op.is_marked(op["weight"]):
        return None
    indices, output = op["indices"], op.outputs[0]
    each = op.marks(indices) | op.marks(op["per_sample_weights"])
    bag = np.searchsorted(op["offsets"].cpu().numpy(), np.arange(len(indices)), "right") - 1
    marks = np.zeros(len(op["offsets"]), np.int64)
    np.bitwise_or.at(marks, bag, expanded(each, indices.shape, [0]))
    return [marks[: len(output), None], *[joined_over(marks)] * (len(op.outputs) - 1)]
