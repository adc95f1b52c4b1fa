"""The nodes that draw random numbers."""

import onnx_ir as ir

from eachgrad.export.editing import attribute, is_op

_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def is_random(model: ir.Model) -> bool:
    kinds = (*_DRAWS, "Bernoulli", "Multinomial", "Dropout")
    return any(is_op(node, *kinds) for node in model.graph.all_nodes())


def seed_apart(model: ir.Model) -> None:
    """Give draws a seed each. OpenVINO merges those of one shape and seed into a single draw."""
    draws = [node for node in model.graph.all_nodes() if is_op(node, *_DRAWS)]
    unseeded = [node for node in draws if attribute(node, "seed") is None]
    if len(unseeded) > 1:
        taken = {attribute(node, "seed") for node in draws}
        seeds = (seed for seed in range(1, len(draws) + 1) if seed not in taken)
        for node, seed in zip(unseeded, seeds, strict=False):
            node.attributes["seed"] = ir.AttrFloat32("seed", float(seed))
