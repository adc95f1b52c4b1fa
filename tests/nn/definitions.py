"""The layers as their papers define them, one sample at a time, in float64."""

import itertools

import torch


def assert_near(actual, expected, tolerance):
    """The largest error is within ``tolerance`` of the largest expected value, or of 1."""
    assert actual.shape == expected.shape
    if expected.numel():
        error = (actual.double() - expected.double()).abs().max()
        assert error <= tolerance * expected.abs().max().clamp(min=1)


def group_norm(x, groups, weight=None, bias=None, eps=1e-5, activation=None):
    samples = []
    for sample in x.double():
        centred = [group - group.mean() for group in sample.chunk(groups)]
        y = torch.cat([group / (group.square().mean() + eps).sqrt() for group in centred])
        shape = (-1, *[1] * (y.ndim - 1))
        if weight is not None:
            y = y * weight.double().view(shape)
        if bias is not None:
            y = y + bias.double().view(shape)
        samples.append({None: y, "relu": y * (y > 0), "silu": y * y.sigmoid()}[activation])
    return torch.stack(samples)


def windows(image, kernel):
    """Yield each position in the kernel, with the values of ``[C, *size]`` that it meets."""
    sizes = [length - k + 1 for length, k in zip(image.shape[1:], kernel, strict=True)]
    for offset in itertools.product(*map(range, kernel)):
        yield offset, image[:, *[slice(o, o + s) for o, s in zip(offset, sizes, strict=True)]]


def low_pass(image, taps):
    taps = taps.flip(list(range(taps.ndim)))
    return sum(taps[offset] * window for offset, window in windows(image, taps.shape))


def pad(image, dim, before, after):
    room = abs(before) + abs(after)
    zeros = image.new_zeros(*image.shape[:dim], room, *image.shape[dim + 1 :])
    length = image.shape[dim] + before + after
    return torch.cat([zeros, image, zeros], dim).narrow(dim, room - before, length)


def modulated_conv(
    x,
    weight,
    styles,
    *,
    demodulate=True,
    up=1,
    down=1,
    padding=0,
    resample_filter=None,
    flip_weight=True,
    noise=None,
    eps=1e-8,
):
    """``padding`` is an integer, or (before, after) per dimension. The filter has full rank."""
    rank = x.ndim - 2
    taps = torch.ones([1] * rank) if resample_filter is None else resample_filter
    pairs = [(padding, padding)] * rank if isinstance(padding, int) else padding
    samples = []
    for sample, style in zip(x.double(), styles.double(), strict=True):
        own = weight.double() * style.view(1, -1, *[1] * rank)
        if demodulate:
            own = torch.stack([row / (row.square().sum() + eps).sqrt() for row in own])
        if not flip_weight:
            own = own.flip(list(range(2, rank + 2)))
        image = sample.new_zeros(len(sample), *[length * up for length in sample.shape[1:]])
        image[:, *[slice(None, None, up)] * rank] = sample * up**rank
        for dim, ((before, after), width) in enumerate(zip(pairs, taps.shape, strict=True), 1):
            if up > 1:
                before, after = before + (width + up - 1) // 2, after + (width - up) // 2
            if down > 1:
                before, after = before + (width - down + 1) // 2, after + (width - down) // 2
            image = pad(image, dim, before, after)
        if up > 1:
            image = low_pass(image, taps.double())
        image = sum(
            torch.tensordot(own[:, :, *offset], window, 1)
            for offset, window in windows(image, own.shape[2:])
        )
        if down > 1:
            image = low_pass(image, taps.double())[:, *[slice(None, None, down)] * rank]
        samples.append(image)
    return torch.stack(samples) + (0 if noise is None else noise.double())


def standardize_weight(weight, eps=1e-5):
    centred = [row - row.mean() for row in weight.double()]
    return torch.stack([row / (row.square().mean() + eps).sqrt() for row in centred])


def derivatives(function, inputs):
    """The output, a loss's gradients (without a graph, then with one), and those of their norm."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    direction = torch.arange(output.numel()).view(output.shape).cos().double()
    loss = (output * direction + output.double().square() / 8).sum()
    plain = torch.autograd.grad(loss, inputs, retain_graph=True)
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    penalty = sum(grad.double().square().mean() for grad in first)
    return output, *plain, *first, *torch.autograd.grad(penalty, inputs)
