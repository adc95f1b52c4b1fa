"""Write the Keras fixtures. It needs tensorflow, tf_keras and tf2onnx, which the tests do not.

The files here came from TensorFlow 2.22, Keras 3.16, tf_keras 2.22 and tf2onnx 1.17.
"""

from pathlib import Path

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
import tf_keras

SHAPES = {"static": (2, 6, 5, 3), "dynamic": (None, None, None, 3)}


def write(library, shape, path):
    layers = library.layers
    model = library.Sequential(
        [
            library.Input(shape[1:]),
            layers.Conv2D(8, 1),
            layers.GroupNormalization(2),
            layers.ReLU(),
            layers.Conv2D(6, 1),
            layers.GroupNormalization(3, center=False, scale=False),
            layers.Conv2D(4, 1),
            layers.GroupNormalization(1),
        ]
    )
    generator = np.random.default_rng(0)
    model.set_weights([generator.normal(size=weight.shape) for weight in model.get_weights()])
    signature = [tf.TensorSpec(shape, tf.float32, name="x")]
    proto, _ = tf2onnx.convert.from_function(tf.function(lambda x: model(x)), signature, opset=15)
    onnx.save(proto, path)


if __name__ == "__main__":
    for name, library in {"keras2": tf_keras, "keras3": keras}.items():
        for kind, shape in SHAPES.items():
            write(library, shape, Path(__file__).with_name(f"{name}_{kind}.onnx"))
