"""Train a small network on scikit-learn's handwritten digits: python calibration/digits.py FOLDER

FOLDER gets saved_model/, calib.npz (training images, no labels) and test.npz (unseen, labelled).
"""

import sys
from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def build_network() -> keras.Model:
    image = keras.Input((8, 8, 1), name="image")
    x = keras.layers.Conv2D(24, 3, padding="same", activation="relu", name="conv1")(image)
    x = keras.layers.DepthwiseConv2D(3, 2, padding="same", activation="relu", name="depthwise")(x)
    x = keras.layers.Conv2D(32, 1, activation="relu", name="pointwise")(x)
    x = keras.layers.Flatten(name="flatten")(x)
    x = keras.layers.Dense(64, activation="relu", name="hidden")(x)
    x = keras.layers.Dense(10, name="logits")(x)
    return keras.Model(image, {"probabilities": keras.layers.Softmax(name="softmax")(x)})


def write_example(folder: Path) -> None:
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    train, test, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=600, stratify=digits.target, random_state=0
    )
    keras.utils.set_random_seed(0)
    network = build_network()
    network.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    network.fit(train, {"probabilities": train_labels}, batch_size=64, epochs=12, verbose=0)
    predicted = np.argmax(network(test)["probabilities"], axis=-1)

    folder.mkdir(parents=True, exist_ok=True)
    network.export(str(folder / "saved_model"), verbose=False)
    np.savez(folder / "calib.npz", image=train[:200])
    np.savez(folder / "test.npz", image=test, label=test_labels)
    print(f"Wrote {folder}. The float model gets {np.mean(predicted == test_labels):.1%} right.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_example(Path(sys.argv[1]))
