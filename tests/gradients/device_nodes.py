"""CPU kernels for operators that only devices have, so that torch builds their real autograd nodes.

Each follows its operator's schema and definition. Layers reach them as they do on a device:
``aten/src/ATen/native/cudnn/RNN.cpp``, ``cuda/RNN.cu`` and ``mps/operations/Linear.mm`` in PyTorch.
"""

from contextlib import contextmanager
from functools import partial

import torch

RELU, TANH, LSTM, GRU = range(4)
aten = torch.ops.aten


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(output_grad, cell_grad, old_cell, cell, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    output_grad, cell_grad = (0 if grad is None else grad for grad in (output_grad, cell_grad))
    total = cell_grad + output_grad * o * (1 - cell.tanh() ** 2)
    parts = [total * g * i * (1 - i), total * old_cell * f * (1 - f), total * i * (1 - g**2)]
    gates = torch.cat([*parts, output_grad * cell.tanh() * o * (1 - o)], 1)
    return gates, total * f, gates.sum(0) if has_bias else None


def gru_cell(input_gates, hidden_gates, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (ir, iz, new), (hr, hz, old) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (new + r * old).tanh()
    return (1 - z) * n + z * state, torch.cat([r, z, n, state, old], 1)


def gru_cell_backward(grad, workspace, has_bias):
    r, z, n, state, old = workspace.chunk(5, 1)
    new_grad = grad * (1 - z) * (1 - n**2)
    both = [new_grad * old * r * (1 - r), grad * (state - n) * z * (1 - z)]
    gates = torch.cat([*both, new_grad], 1), torch.cat([*both, new_grad * r], 1)
    return *gates, grad * z, *(part.sum(0) if has_bias else None for part in gates)


def one_direction(mode, steps, weights, output, cell, projects, backwards):
    """``steps`` has one ``[sequences that reach this step, features]`` tensor for each step."""
    *weights, projection = weights if projects else [*weights, None]
    biases = [bias.flatten() for bias in weights[2:]] or [None, None]
    gates = (output if cell is None else cell).shape[1] * (1, 1, 4, 3)[mode]
    outputs = {}
    for time in reversed(range(len(steps))) if backwards else range(len(steps)):
        live = len(steps[time])
        x = steps[time] @ weights[0].view(gates, -1).T
        h = output[:live] @ weights[1].view(gates, -1).T
        if mode == LSTM:
            new, new_cell, _ = lstm_cell(x, h, cell[:live], *biases)
            new = new @ projection.view(-1, new.shape[1]).T if projects else new
            cell = torch.cat([new_cell, cell[live:]])
        elif mode == GRU:
            new, _ = gru_cell(x, h, output[:live], *biases)
        else:
            new = x + h + (0 if biases[0] is None else sum(biases))
            new = new.relu() if mode == RELU else new.tanh()
        outputs[time], output = new, torch.cat([new, output[live:]])
    return [outputs[time] for time in range(len(steps))], output, cell


def all_layers(x, weights, each, hx, cx, settings, seed):
    mode, _, proj_size, layers, batch_first, dropout, train, bidirectional, sizes = settings[:9]
    steps = x.split(sizes) if sizes else x.unbind(int(batch_first))
    generator, directions, last = torch.Generator().manual_seed(seed), 1 + bidirectional, []
    for layer in range(layers):
        if layer and train and dropout:
            masks = (torch.rand(step.shape, generator=generator) >= dropout for step in steps)
            steps = [step * mask / (1 - dropout) for step, mask in zip(steps, masks, strict=True)]
        sides = []
        for k in range(layer * directions, (layer + 1) * directions):
            own, cell = weights[k * each : (k + 1) * each], None if cx is None else cx[k]
            side, *states = one_direction(mode, steps, own, hx[k], cell, proj_size, k % directions)
            sides.append(side)
            last.append(states)
        steps = [torch.cat(parts, 1) for parts in zip(*sides, strict=True)]
    y = torch.cat(steps) if sizes else torch.stack(steps).transpose(0, int(batch_first))
    outputs, cells = zip(*last, strict=True)
    return y, torch.stack(outputs), hx.new_empty(0) if cx is None else torch.stack(cells)


def cudnn_rnn(x, weights, each, buffer, hx, cx, *settings):
    """The reserve holds only the seed of the dropout, and is longer where there is one."""
    drops = settings[5] > 0
    reserve = torch.randint(1, 256, (9,)).byte() if drops else torch.ones(2, dtype=torch.uint8)
    results = all_layers(x, weights, each, hx, cx, settings, int(reserve[0]))
    return *results, reserve, buffer


def cudnn_rnn_backward(x, weights, each, buffer, hx, cx, y, y_grad, h_grad, c_grad, *rest):
    *settings, reserve, wanted = rest
    assert settings[6], "cuDNN's backward pass needs training mode"
    seed = int(reserve[0])
    assert seed, "cuDNN's backward pass spoils the reserve"
    reserve.zero_()
    recording = torch._C._SetExcludeDispatchKeyGuard(
        torch._C.DispatchKey.AutogradFunctionality, False
    )
    with recording, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(*[same] * 2):
        leaves = [None if t is None else t.detach().requires_grad_() for t in (x, hx, cx, *weights)]
        results = all_layers(leaves[0], leaves[3:], each, *leaves[1:3], settings, seed)
        pairs = zip(results, (y_grad, h_grad, c_grad), strict=True)
        total = sum((result * grad).sum() for result, grad in pairs if grad is not None)
        given = [leaf for leaf in leaves if leaf is not None]
        grads = iter(torch.autograd.grad(total, given, materialize_grads=True))
    grads = [None if leaf is None else next(grads) for leaf in leaves]
    return *grads[:3], grads[3:] if wanted[3] else []


def same(tensor):
    return tensor


def as_autocast_gives_them(weights, dtype):
    """Each weight becomes a column in one flat buffer, of which autograd does not see it a view."""
    buffer, columns, start = (
        weights[0].new_zeros(sum(map(torch.numel, weights)), dtype=dtype),
        [],
        0,
    )
    for weight in weights:
        column = buffer.new_empty(0).set_(buffer.untyped_storage(), start, (weight.numel(), 1))
        columns.append(column.copy_(weight.view_as(column)))
        start += weight.numel()
    return buffer, columns


def through_cudnn(mode, narrow, x, sizes, states, weights, has_biases, layers, *settings):
    dropout, train, bidirectional, batch_first = settings
    hx, cx = states if mode == LSTM else (states, None)
    hidden = (hx if cx is None else cx).shape[2]
    projected = hx.shape[2] if hx.shape[2] != hidden else 0
    each = 2 + 2 * has_biases + bool(projected)
    # cuDNN's buffer is the weights' own memory, and comes back as one of the results.
    buffer = weights[0].new_empty(0).set_(weights[0].untyped_storage())
    if narrow is not None:
        x, hx, cx = (None if tensor is None else tensor.to(narrow) for tensor in (x, hx, cx))
        buffer, weights = as_autocast_gives_them(weights, narrow)
    shape = mode, hidden, projected, layers, batch_first
    options = dropout, train, bidirectional, sizes, None
    results = torch._cudnn_rnn(x, weights, each, buffer, hx, cx, *shape, *options)
    return results[: 3 if mode == LSTM else 2]


def through_cudnn_padded(mode, narrow, x, *rest):
    return through_cudnn(mode, narrow, x, [], *rest)


def through_cudnn_packed(mode, narrow, x, sizes, *rest):
    with torch._C.DisableTorchFunction():  # C++ reads them through a pointer.
        sizes = sizes.tolist()
    return through_cudnn(mode, narrow, x, sizes, *rest, False)


def through_lstm_cell(x, states, input_weight, hidden_weight, *biases):
    gates = x @ input_weight.T, states[0] @ hidden_weight.T
    return aten._thnn_fused_lstm_cell(*gates, states[1], *biases)[:2]


def through_gru_cell(x, state, input_weight, hidden_weight, *biases):
    return aten._thnn_fused_gru_cell(x @ input_weight.T, state @ hidden_weight.T, state, *biases)[0]


def cudnn_batch_norm(x, *rest):
    """Its backward pass in eval mode is the CPU's own."""
    return *aten.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(x, grad, weight, *statistics_and_eps_and_reserve):
    *statistics, eps, _ = statistics_and_eps_and_reserve
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def rms_norm(x, shape, weight, eps):
    inverse = (x.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x * inverse * weight, inverse


def rms_norm_backward(grad, x, shape, inverse, weight, wanted):
    unit, scaled = x * inverse, grad * weight
    along = (scaled * unit).mean(tuple(range(-len(shape), 0)), keepdim=True)
    return (scaled - unit * along) * inverse, (grad * unit).sum_to_size(shape)


def linear(x, weight, bias=None):
    return (x @ weight.t() + (0 if bias is None else bias)).clone()


def linear_backward(x, grad, weight, wanted):
    rows = grad.reshape(-1, len(weight) if weight.dim() == 2 else 1)
    x_grad = (rows @ weight.reshape(-1, x.shape[-1])).view(x.shape)
    weight_grad = (rows.T @ x.reshape(-1, x.shape[-1])).view(weight.shape)
    grads = x_grad, weight_grad, rows.sum(0)
    return tuple(grad if needed else None for grad, needed in zip(grads, wanted, strict=True))


@contextmanager
def like_cuda(narrow=None):
    """Recurrent layers take cuDNN's node, in the dtype ``narrow`` if given, and cells are fused."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn", cudnn_rnn, "CPU")
        library.impl("_cudnn_rnn_backward", cudnn_rnn_backward, "CPU")
        library.impl("_thnn_fused_lstm_cell", lstm_cell, "CPU")
        library.impl("_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward, "CPU")
        library.impl("_thnn_fused_gru_cell", gru_cell, "CPU")
        library.impl("_thnn_fused_gru_cell_backward", gru_cell_backward, "CPU")
        library.impl("cudnn_batch_norm", cudnn_batch_norm, "CPU")
        library.impl("cudnn_batch_norm_backward", cudnn_batch_norm_backward, "CPU")
        library.impl("_fused_rms_norm", rms_norm, "CPU")
        library.impl("_fused_rms_norm_backward", rms_norm_backward, "CPU")
        for mode, name in enumerate(["rnn_relu", "rnn_tanh", "lstm", "gru"]):
            for kind, route in (("input", through_cudnn_padded), ("data", through_cudnn_packed)):
                library.impl(f"{name}.{kind}", partial(route, mode, narrow), "AutogradCPU")
        library.impl("lstm_cell", through_lstm_cell, "AutogradCPU")
        library.impl("gru_cell", through_gru_cell, "AutogradCPU")
        yield


@contextmanager
def like_mps():
    """``linear`` has a kernel of its own, and so a node of its own."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("linear", linear, "CPU")
        library.impl("linear_backward", linear_backward, "CPU")
        yield
