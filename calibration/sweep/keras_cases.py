"""Keras's layers and activations. After a hyphen, a name tells of options that change the ops."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from case import Case, Input, check_complete
from keras import layers

LAYERS_LEFT_OUT = {
    "not layers that compute": "Input InputLayer InputSpec Layer Wrapper serialize deserialize",
    "shorthands for layers": "add average concatenate dot maximum minimum multiply subtract",
    "wrappers of another model": "FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper",
}
ACTIVATIONS_LEFT_OUT = {"not activations": "get serialize deserialize"}

VECTOR, STEPS, MAP, VOLUME = Input((16,)), Input((8, 4)), Input((8, 8, 4)), Input((4, 6, 6, 2))
PIXELS = Input((8, 8, 3), 0, 255)
IDS, WORDS = Input((6,), 0, 10, "int32"), Input((1,), 0, 10, "string")
SOUND = Input((256,), -1, 1)
LAYERS: dict[str, Case] = {}


def add(name: str, inputs: Input | list[Input], *arguments: Any, **options: Any) -> None:
    """A list of inputs is given to the layer as a list."""
    kind = getattr(layers, name.partition("-")[0])
    if isinstance(inputs, list):
        LAYERS[name] = Case(lambda *xs: kind(*arguments, **options)(list(xs)), *inputs)
    else:
        LAYERS[name] = Case(lambda x: kind(*arguments, **options)(x), inputs)


for rank, space in (("1D", STEPS), ("2D", MAP), ("3D", VOLUME)):
    add(f"Conv{rank}", space, 4, 3, padding="same")
    add(f"Conv{rank}Transpose", space, 4, 3, strides=2, padding="same")
    add(f"ConvLSTM{rank}", Input((3, *space.shape)), 2, 3, padding="same")
    for pool in ("AveragePooling", "MaxPooling"):
        add(f"{pool}{rank}", space, 2)
        add(f"{pool}{rank}-same", space, 3, strides=2, padding="same")
        add(f"Global{pool}{rank}", space)
        add(f"Adaptive{pool}{rank}", space, 3)
    for resizer in ("Cropping", "ZeroPadding"):
        add(f"{resizer}{rank}", space, 1)
    add(f"UpSampling{rank}", space, 2)
    add(f"SpatialDropout{rank}", space, 0.5)
    if rank != "3D":
        add(f"DepthwiseConv{rank}", space, 3, depth_multiplier=2)
        add(f"SeparableConv{rank}", space, 4, 3)
add("Conv1D-causal", STEPS, 4, 3, padding="causal", dilation_rate=2)
add("Conv2D-dilated", MAP, 4, 3, padding="same", dilation_rate=2)
add("Conv2D-groups", MAP, 4, 3, groups=2)
add("UpSampling2D-bilinear", MAP, 2, interpolation="bilinear")

for name in ("ActivityRegularization", "ELU", "Identity", "LeakyReLU", "PReLU", "ReLU", "Softmax"):
    add(name, VECTOR)
for name in ("AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"):
    add(name, VECTOR, 0.5)
for name in ("Batch", "Layer", "RMS", "Unit"):
    add(f"{name}Normalization", MAP)
for name in ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"):
    add(name, [VECTOR, VECTOR])
add("Activation", VECTOR, "relu")
add("Dense", VECTOR, 8)
add("TernaryDense", VECTOR, 8)
add("EinsumDense", STEPS, "abc,cde->abde", (8, 2, 3), bias_axes="de")
add("Dot", [STEPS, STEPS], 2)
add("Embedding", IDS, 10, 8)
add("ReversibleEmbedding", IDS, 10, 8)
add("GroupNormalization", MAP, 2)
add("Normalization", STEPS, mean=[1, 0, -1, 2], variance=[1, 2, 3, 4])
add("Flatten", MAP)
add("Masking", STEPS)
add("Permute", STEPS, (2, 1))
add("RepeatVector", VECTOR, 3)
add("Reshape", VECTOR, (4, 4))
add("Lambda", VECTOR, lambda x: x * 2)
add("Attention", [STEPS, STEPS])
add("AdditiveAttention", [STEPS, STEPS])


def _attention(kind: Callable[..., Any], *sizes: int, **options: Any) -> Case:
    return Case(lambda x: kind(*sizes)(x, x, **options), STEPS)


LAYERS["MultiHeadAttention"] = _attention(layers.MultiHeadAttention, 2, 4)
LAYERS["MultiHeadAttention-causal"] = _attention(
    layers.MultiHeadAttention, 2, 4, use_causal_mask=True
)
LAYERS["GroupQueryAttention"] = _attention(layers.GroupQueryAttention, 4, 4, 2)


def _of(make: Callable[[], Any], x: Input) -> Case:
    return Case(lambda x: make()(x), x)


for name in ("GRU", "LSTM", "SimpleRNN"):
    add(name, STEPS, 8, return_sequences=True)
    cell = getattr(layers, f"{name}Cell")
    LAYERS[f"{name}Cell"] = _of(lambda cell=cell: layers.RNN(cell(8)), STEPS)
LAYERS |= {
    "RNN": _of(lambda: layers.RNN(layers.GRUCell(8), go_backwards=True, unroll=True), STEPS),
    "StackedRNNCells": _of(lambda: layers.RNN([layers.LSTMCell(8), layers.GRUCell(8)]), STEPS),
    "Bidirectional": _of(lambda: layers.Bidirectional(layers.LSTM(8)), STEPS),
    "TimeDistributed": _of(lambda: layers.TimeDistributed(layers.Dense(8)), STEPS),
    "SpectralNormalization": _of(lambda: layers.SpectralNormalization(layers.Dense(8)), VECTOR),
    "Pipeline": _of(lambda: layers.Pipeline([layers.Rescaling(2), layers.RandomFlip()]), PIXELS),
}

add("CategoryEncoding", IDS, 10, "multi_hot")
add("Discretization", VECTOR, [-1.0, 0.0, 1.0])
add("Hashing", IDS, 4)
add("HashedCrossing", [Input((1,), 0, 10, "int32")] * 2, 4)
add("IntegerLookup", IDS, vocabulary=[7, 2, 5, 3])
add("StringLookup", WORDS, vocabulary=["7", "2", "5", "3"])
add("TextVectorization", WORDS, vocabulary=["7", "2", "5", "3"], output_sequence_length=2)
add("MelSpectrogram", SOUND, 64, 32, num_mel_bins=8)
add("STFTSpectrogram", Input((256, 1), -1, 1), "log", 64, 32)

add("CenterCrop", PIXELS, 4, 4)
add("RandomCrop", PIXELS, 4, 4)
add("Resizing", PIXELS, 12, 6)
add("Rescaling", PIXELS, 1 / 127.5, -1)
add("MaxNumBoundingBoxes", PIXELS, 4)
add("RandomTranslation", PIXELS, 0.2, 0.2)
add("RandomPosterization", PIXELS, 4)
add("ContrastLimitedAdaptiveHistogramEqualization", PIXELS, tile_grid_size=(2, 2))
for name in ["AugMix", "AutoContrast", "CutMix", "MixUp", "Mosaic", "RandAugment"]:
    add(name, PIXELS)
add("Solarization", PIXELS)
# On its own it returns its very input, which Keras takes for a cycle.
LAYERS["Equalization"] = _of(
    lambda: layers.TimeDistributed(layers.Equalization()), Input((2, 8, 8, 3), 0, 255)
)
for name in ["ColorJitter", "ElasticTransform", "Erasing", "Flip", "GaussianBlur", "Perspective"]:
    add(f"Random{name}", PIXELS)
for name in ["Brightness", "ColorDegeneration", "Contrast", "Grayscale", "Hue", "Invert"]:
    add(f"Random{name}", PIXELS, 0.3)
for name in ["Rotation", "Saturation", "Sharpness", "Shear", "Zoom"]:
    add(f"Random{name}", PIXELS, 0.3)

_ALIASES = ("get", "serialize", "deserialize", "swish", "hard_swish", "threshold")
ACTIVATIONS = {
    name: _of(lambda name=name: layers.Activation(name), Input((16,), -5, 5))
    for name in dir(keras.activations)
    if not name.startswith("_") and name not in _ALIASES
}
ACTIVATIONS["threshold"] = Case(lambda x: keras.activations.threshold(x, 0.5, 0.0), VECTOR)

check_complete(layers, LAYERS, LAYERS_LEFT_OUT)
check_complete(keras.activations, ACTIVATIONS, ACTIVATIONS_LEFT_OUT)


def build(case: Case, rng: np.random.Generator) -> keras.Model:
    """With a free batch size, and no weight left at 0 or 1, which would hide a lost one."""
    inputs = {
        f"x{n}": keras.Input(x.shape, dtype=x.dtype, name=f"x{n}")
        for n, x in enumerate(case.inputs)
    }
    model = keras.Model(inputs, {"y0": case.call(*inputs.values())})
    for weight in model.weights:
        if weight.dtype == "float32" and np.ptp(weight.numpy()) == 0:
            weight.assign_add(rng.uniform(0.1, 0.5, weight.shape).astype(np.float32))
    return model
