"""Build a SavedModel and its float.tflite: build_network.py NETWORK WEIGHTS.npz FOLDER"""

import sys
from itertools import count
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers


class Blocks:
    """Keras layers that take their weights from a PyTorch state dict."""

    def __init__(self, weights, epsilon, same_padding):
        self.weights, self.epsilon, self.same_padding = weights, epsilon, same_padding

    def has(self, name):
        return f"{name}.weight" in self.weights

    def convolve(self, x, name, norm, stride=1):
        kernel = self.weights[f"{name}.weight"]
        filters, depth, size, _ = kernel.shape
        options = {"strides": stride, "use_bias": False, "padding": "same"}
        if stride > 1 and size > 1 and not self.same_padding:
            x, options["padding"] = layers.ZeroPadding2D(size // 2)(x), "valid"
        if depth == 1:
            x = _apply(layers.DepthwiseConv2D(size, **options), x, kernel.transpose(2, 3, 0, 1))
        else:
            x = _apply(layers.Conv2D(filters, size, **options), x, kernel.transpose(2, 3, 1, 0))
        parts = ("weight", "bias", "running_mean", "running_var")
        moments = [self.weights[f"{norm}.{part}"] for part in parts]
        return _apply(layers.BatchNormalization(epsilon=self.epsilon), x, *moments)

    def classify(self, x, name):
        matrix, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return _apply(layers.Dense(len(bias)), layers.GlobalAveragePooling2D()(x), matrix.T, bias)


def _apply(layer, x, *weights):
    y = layer(x)
    layer.set_weights(weights)
    return y


def efficientnet_lite0(weights, image):
    blocks = Blocks(weights, 1e-3, same_padding=True)

    def activated(*arguments):
        return layers.ReLU(6.0)(blocks.convolve(*arguments))

    x = activated(image, "_conv_stem", "_bn0", 2)
    for number in count():
        at, y = f"_blocks.{number}", x
        if not blocks.has(f"{at}._project_conv"):
            break
        if blocks.has(f"{at}._expand_conv"):
            y = activated(y, f"{at}._expand_conv", f"{at}._bn0")
        y = activated(y, f"{at}._depthwise_conv", f"{at}._bn1", 1 + (number in (1, 3, 5, 11)))
        y = blocks.convolve(y, f"{at}._project_conv", f"{at}._bn2")
        x = layers.Add()([x, y]) if x.shape == y.shape else y
    return blocks.classify(activated(x, "_conv_head", "_bn1"), "_fc")


def resnet18(weights, image):
    blocks = Blocks(weights, 1e-5, same_padding=False)
    x = layers.ReLU()(blocks.convolve(image, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for at in (f"layer{1 + number // 2}.{number % 2}" for number in range(8)):
        shortcut, stride = x, 1 + blocks.has(f"{at}.downsample.0")
        if stride > 1:
            shortcut = blocks.convolve(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        x = layers.ReLU()(blocks.convolve(x, f"{at}.conv1", f"{at}.bn1", stride))
        x = layers.ReLU()(layers.Add()([shortcut, blocks.convolve(x, f"{at}.conv2", f"{at}.bn2")]))
    return blocks.classify(x, "fc")


if __name__ == "__main__":
    network, weights_file, folder = sys.argv[1:]
    build = {"EfficientNet-Lite0": efficientnet_lite0, "ResNet-18": resnet18}[network]
    image = keras.Input((224, 224, 3), name="image")
    saved_model = str(Path(folder, "saved_model"))
    keras.Model(image, build(dict(np.load(weights_file)), image)).export(saved_model, verbose=False)
    content = tf.lite.TFLiteConverter.from_saved_model(saved_model).convert()
    Path(folder, "float.tflite").write_bytes(content)
