"""Tiny calls that make each of torch's nodes, for ``audit``. Settings differ from their defaults.

Most lengths are equal, so that no shape gives away a dimension that was read wrongly. An operation
needs no case if nothing is read from its node but shapes, as with activations and pooling.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence


@dataclass(frozen=True)
class Operands:
    """Makes tensors of any shape that need gradients, from a generator of its own."""

    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __call__(self, *shape: int) -> Tensor:
        return self.constant(*shape).requires_grad_()

    def constant(self, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=self.generator, dtype=self.dtype)
        return values.add_(0.25).to(self.device)


Case: TypeAlias = Callable[[Operands], Any]  # It returns a tensor, or nested sequences of them.


def _ids() -> Tensor:
    return torch.tensor([[1, 1], [0, 3]])


def _swap() -> Tensor:
    return torch.tensor([1, 0])


def _cube(t: Operands) -> Tensor:
    return t(2, 2, 2)


def _sparse(t: Operands) -> Tensor:
    return t.constant(2).diag().flip(0).to_sparse()


def _along_a_dimension(name: str) -> Case:
    return lambda t: getattr(torch, name)(_cube(t), -2)


def _assigned(t: Operands) -> tuple[Tensor, Tensor]:
    whole, block = _cube(t).clone(), t(4, 2).clone()
    whole.permute(2, 0, 1).mul_(t(2, 2))
    block[1:3] = t(2, 2)
    return whole, block


def _input_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)[0]


def _spectra(t: Operands) -> Any:
    return torch.fft.irfft(torch.fft.fft(torch.fft.rfft(_cube(t), dim=-2), dim=-2), dim=-2)


def _bags(t: Operands) -> list[Tensor]:
    ids, offsets = _ids().flatten(), torch.tensor([0, 3])
    weighted = F.embedding_bag(ids, t(4, 2), offsets, mode="sum", per_sample_weights=t(4))
    modes = ("mean", "max")
    return [
        weighted,
        *(F.embedding_bag(ids, t(4, 2), offsets, mode=m, padding_idx=0) for m in modes),
    ]


def _batch_norm(function: Callable[..., Any], t: Operands) -> list[Any]:
    statistics = t.constant(2), t.constant(2)
    return [
        function(t(2, 2, 2, 2), t(2), t(2), *statistics, mode, 0.1, 0.5) for mode in (False, True)
    ]


def _recurrent(t: Operands, kind: type[nn.RNNBase], *, packs: bool = False, **options: Any) -> Any:
    # On the meta device, the layer draws no numbers from the global generator.
    layer = kind(2, 4, device="meta", dtype=t.dtype, **options).to_empty(device=t.device)  # type: ignore[arg-type]
    for weight in layer.parameters():
        weight.detach().copy_(t.constant(*weight.shape) - 0.75)
    return layer.forward(pack_padded_sequence(_cube(t), [2, 1]) if packs else _cube(t))


_ALONG_A_DIMENSION = {
    operation: operation.lower()
    for operation in """
        Sum Nansum Mean Prod Max Min Amax Amin Median Nanmedian Mode Var Std Logsumexp Softmax
        Cumsum Cumprod Cummax Cummin Logcumsumexp Sort Unbind
    """.split()  # noqa: SIM905
} | {"VarMean": "var_mean", "StdMean": "std_mean", "LogSoftmax": "log_softmax"}

CASES: dict[str, Case] = {
    **{operation: _along_a_dimension(name) for operation, name in _ALONG_A_DIMENSION.items()},
    "LinalgVectorNorm": lambda t: torch.linalg.vector_norm(_cube(t), dim=-2),
    "Norm": lambda t: torch.ops.aten.norm(_cube(t), 3, [-2]),
    "Aminmax": lambda t: _cube(t).aminmax(dim=-2),
    "Kthvalue": lambda t: _cube(t).kthvalue(1, -2),
    "SafeSoftmax": lambda t: torch.ops.aten._safe_softmax(_cube(t), -2),
    "SoftmaxBackwardData": lambda t: _input_gradient(lambda x: x.softmax(-2), _cube(t)),
    "LogSoftmaxBackwardData": lambda t: _input_gradient(lambda x: x.log_softmax(-2), _cube(t)),
    **dict.fromkeys(["FftR2C", "FftC2C", "FftC2R"], _spectra),
    "Topk": lambda t: _cube(t).topk(2, -2),
    "Glu": lambda t: F.glu(t(2, 4, 2), -2),
    "NllLoss": lambda t: F.nll_loss(t(2, 2), _swap(), reduction="none"),
    "NllLoss2D": lambda t: F.nll_loss(t(2, 2, 2, 2), _swap().repeat(2, 2, 1), reduction="none"),
    # Broadcasting and scaling
    "Add": lambda t: [torch.add(t(2, 2), t(2), alpha=3), t(2) + t(2, 2)],
    "Sub": lambda t: [torch.sub(t(2, 2), t(2), alpha=3), t(2) - t(2, 2)],
    "Mul": lambda t: [t(2, 1) * t(2), t(2) * 3],
    "Div": lambda t: [t(2, 1) / t(2), t(2) / 3],
    "Neg": lambda t: -t(2),
    "Addcmul": lambda t: torch.addcmul(t(2), t(2, 1), t(2), value=3),
    "PreluKernel": lambda t: F.prelu(_cube(t) - 0.75, t(2)),
    "Expand": lambda t: [t(2, 1).expand(2, 2, 2), t(2).expand(1, 2)],
    "Repeat": lambda t: t(2, 2).repeat(2, 2, 1),
    "CopyBackwards": lambda t: t(2, 2).clone().copy_(t(2, 2)),
    # Views, cuts and joins
    "View": lambda t: _cube(t).view(2, 4),
    "T": lambda t: t(2, 2).t(),
    "Transpose": lambda t: _cube(t).transpose(0, -1),
    "Permute": lambda t: _cube(t).permute(1, -1, 0),
    "Select": lambda t: _cube(t).select(-2, -1),
    "Slice": lambda t: [t(2, 4)[:, -2:], t(4, 2)[1::2]],
    "Split": lambda t: t(2, 4).split(2, -1),
    "SplitWithSizes": lambda t: t(2, 4).split([1, 2, 1], -1),
    "UnsafeSplit": lambda t: t(2, 4).unsafe_split(2, -1),
    "UnsafeSplitWithSizes": lambda t: t(2, 4).unsafe_split_with_sizes([1, 2, 1], -1),
    "SelectBackward": lambda t: _input_gradient(lambda x: x.select(-2, -1), _cube(t)),
    "SliceBackward": lambda t: _input_gradient(lambda x: x[:, 1:], _cube(t)),
    "Stack": lambda t: torch.stack([t(2, 2), t(2, 2)], -2),
    "Cat": lambda t: torch.cat([t(2, 1), t.constant(2, 1), t(2, 2)], -1),
    "Flip": lambda t: _cube(t).flip(-2),
    "Roll": lambda t: _cube(t).roll(1, -2),
    "Unfold": lambda t: t(2, 3, 2).unfold(-2, 2, 1),
    "Diagonal": lambda t: t(2, 2, 2, 2).diagonal(0, 0, -2),
    "ConstantPadNd": lambda t: F.pad(_cube(t), (0, 0, 1, -1)),
    "CopySlices": _assigned,
    "AsStrided": lambda t: _cube(t).clone().permute(2, 0, 1).mul_(3),
    "PackPaddedSequence": lambda t: pack_padded_sequence(_cube(t), [2, 2], batch_first=True).data,
    # Indexing
    "Gather": lambda t: t(2, 2).gather(-1, _swap().repeat(2, 1)),
    "Scatter": lambda t: t(2, 2).scatter(-1, _swap().repeat(2, 1), t(2, 2)),
    "ScatterAdd": lambda t: t(2, 2).scatter_add(-1, _swap().repeat(2, 1), t(2, 2)),
    "ScatterReduce": lambda t: t(2, 2).scatter_reduce(-1, _swap().repeat(2, 1), t(2, 2), "sum"),
    "IndexCopy": lambda t: t(2, 2).index_copy(-1, _swap(), t(2, 2)),
    "IndexFill": lambda t: t(2, 2).index_fill(-1, _swap()[:1], 3),
    "IndexAdd": lambda t: t(2, 2).index_add(-1, _swap(), t(2, 2)),
    "IndexSelect": lambda t: t(4, 2).index_select(0, torch.tensor([1, 2, 3, 0])),
    "Index": lambda t: [t(4, 2)[_ids()], _cube(t)[torch.arange(2), :, _swap()]],
    "UnsafeIndex": lambda t: torch.ops.aten._unsafe_index(_cube(t), [None, _swap()]),
    "IndexReduce": lambda t: t(2, 2).index_reduce(-1, _swap(), t(2, 2), "mean"),
    "IndexPut": lambda t: t(2, 2).index_put((_swap(),), t(2, 2)),
    "IndexPutImpl": lambda t: torch._index_put_impl_(t(2, 2).clone(), (_swap(),), t(2, 2)),
    "UnsafeIndexPut": lambda t: torch._unsafe_index_put(t(2, 2), (_swap(),), t(2, 2)),
    "Take": lambda t: t(2, 2).take(torch.tensor([3, 1])),
    "MaskedSelect": lambda t: t(2, 2).masked_select(_ids() == 1),
    "MaskedScatter": lambda t: t(2, 2).masked_scatter((_ids() == 1).T, t(4)),
    "SegmentReduce": lambda t: torch.segment_reduce(t(4, 2), "sum", lengths=torch.tensor([1, 3])),
    "Embedding": lambda t: F.embedding(_ids(), t(4, 2), padding_idx=0),
    "EmbeddingBag": _bags,
    # Layers
    "Mm": lambda t: [left @ t(2, 2) for left in (t(2, 2), _sparse(t))],
    "Bmm": lambda t: torch.bmm(_cube(t), _cube(t)),
    "Mv": lambda t: t(2, 2) @ t(2),
    "Addmm": lambda t: [
        torch.addmm(t(2), left, t(2, 2), beta=0.7, alpha=1.3) for left in (t(2, 2), _sparse(t))
    ],
    "Baddbmm": lambda t: torch.baddbmm(t(2), _cube(t), _cube(t), beta=0.7, alpha=1.3),
    "Addmv": lambda t: torch.addmv(t(1), t(2, 2), t(2), beta=0.7, alpha=1.3),
    "SparseAddmm": lambda t: torch.sparse.addmm(t(2, 2), _sparse(t), t(2, 2), beta=0.7, alpha=1.3),
    "Convolution": lambda t: [
        F.conv2d(t(2, 2, 3, 4), t(2, 1, 2, 2), t(2), (2, 1), (1, 0), (1, 2), groups=2),
        F.conv_transpose1d(_cube(t), _cube(t), t(2), stride=2, output_padding=1),
    ],
    "ConvolutionBackward": lambda t: _input_gradient(
        lambda x: F.conv1d(x, _cube(t), stride=2), t(2, 2, 4)
    ),
    "NativeGroupNorm": lambda t: F.group_norm(t(2, 4, 2), 2, t(4), t(4), eps=0.5),
    "NativeLayerNorm": lambda t: [
        F.layer_norm(_cube(t), (2, 2), t(2, 2), t(2, 2), eps=0.5),
        F.layer_norm(t(2, 4), (4,), eps=0.5),
    ],
    "NativeLayerNormBackward": lambda t: _input_gradient(
        lambda x: F.layer_norm(x, (2, 2), t(2, 2), t(2, 2)), _cube(t)
    ),
    "NativeBatchNormLegit": lambda t: _batch_norm(torch._native_batch_norm_legit, t),
    "NativeBatchNorm": lambda t: _batch_norm(torch.native_batch_norm, t),
    "ScaledDotProductFlashAttentionForCpu": lambda t: (
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*(t(2, 2, 2, 2) for _ in "qkv"))
    ),
}
"""These run on the CPU, in float64."""

DEVICE_CASES: dict[str, Case] = {
    "MkldnnRnnLayer": lambda t: _recurrent(t, nn.LSTM, bidirectional=True),
    "CudnnRnn": lambda t: [
        _recurrent(t, nn.LSTM, num_layers=2, proj_size=2, batch_first=True),
        _recurrent(t, nn.GRU, bidirectional=True, packs=True),
        _recurrent(t, nn.RNN, bias=False),
    ],
    "ThnnFusedLstmCell": lambda t: torch.ops.aten._thnn_fused_lstm_cell(
        t(2, 8), t(2, 8), t(2, 2), t(8), t(8)
    ),
    "ThnnFusedGruCell": lambda t: torch.ops.aten._thnn_fused_gru_cell(
        t(2, 6), t(2, 6), t(2, 2), t(6), t(6)
    )[0],
    "CudnnBatchNorm": lambda t: _batch_norm(torch.cudnn_batch_norm, t),
    "FusedRmsNorm": lambda t: torch.ops.aten._fused_rms_norm(t(2, 2, 4), [4], t(4), 0.5)[0],
    "GroupedMm": lambda t: torch._grouped_mm(
        t(4, 4), t(2, 4, 4), torch.tensor([1, 4], dtype=torch.int32, device=t.device)
    ),
    "Linear": lambda t: F.linear(_cube(t), t(2, 2), t(2)),
}
"""These run on the device where the node was met, in float32."""
