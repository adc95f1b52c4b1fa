"""A mean cross-entropy divides by the weight of all the batch's labels.

With ignored labels or class weights, one record would then rescale the gradients of all the others.
So each record's labels are divided by their own number. The loss keeps the value that torch gives.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from eachgrad import internals
from eachgrad.graph import nodes
from eachgrad.precision import widened
from eachgrad.privacy.data.transfer import to_device
from eachgrad.privacy.flow import marks as mk
from eachgrad.privacy.flow.trail import Trail

SIGNATURES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}


def by_own_counts(trail: Trail, function: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
    given = SIGNATURES[function].bind(*args, **kwargs).arguments
    is_mean = given.get("reduction", "mean") == "mean"
    is_mean &= given.get("size_average") is None and given.get("reduce") is None
    labels = given["target"]
    trains = given["input"].requires_grad and torch.is_grad_enabled()
    if not (is_mean and trains and labels.numel()) or labels.is_floating_point():
        return function(*args, **kwargs)
    with ExitStack() as stack:
        if nodes.is_packing():
            # A checkpoint will recompute torch's own version, and must find just its tensors.
            function(*args, **kwargs)
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            )
        each = function(**given | {"reduction": "none"})
        reading = trail.read(each)
        if reading is None or mk.any_mixed(reading.marks):  # No batch, or one that will be refused.
            return function(*args, **kwargs)
        with internals.no_dispatch_modes(), torch.no_grad():
            counted = (labels != given.get("ignore_index", -100)).view(each.shape)
            factors = 1 / _divisors(trail, reading.marks, counted).to(widened(each).dtype)
            total = counted.sum()
            if (weights := given.get("weight")) is not None:
                total = (weights[labels * counted] * counted).sum()
                factors /= weights[0].where(weights.min() == weights.max(), 1)  # Equal ones cancel.
            value = widened(each).sum() / total
        trail.mark(factors, reading.marks, reading.entry)
        loss = (each * factors).sum().to(each.dtype)
    with internals.no_dispatch_modes():
        loss.data.copy_(value)
    return loss


def _divisors(trail: Trail, marks: mk.Marks, counted: Tensor) -> Tensor:
    """For each label, its record's count; times the number of records, in a mean over the batch."""
    records = max(trail.batch.records, 1)
    numbers = to_device(torch.as_tensor(mk.record_numbers(marks)), counted.device).expand(
        counted.shape
    )
    counts = counted.new_zeros(records, dtype=torch.int64)
    counts.index_add_(0, numbers.reshape(-1), counted.reshape(-1).long())
    # A mask may select just one record's labels. Without one, this is a loop over the records.
    spans_batch = len(np.unique(marks)) > 1 or bool(trail.log.arranged_by)
    return (counts.clamp(min=1) * (records if spans_batch else 1))[numbers]
