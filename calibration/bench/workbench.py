"""The models and samples that the sections share. Each is made when it is first asked for."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from environments import python_for
from PIL import Image
from processes import job, measure
from sklearn.datasets import load_sample_images

# Each network's mean and standard deviation of pixels.
NETWORKS = {
    "EfficientNet-Lite0": (127.0, 128.0),
    "ResNet-18": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}
_SIDE = 224


@dataclass(frozen=True)
class Size:
    samples: int
    repeats: int
    depth: int
    width: int
    large_layers: int
    large_width: int


FULL = Size(samples=200, repeats=2, depth=30, width=8192, large_layers=48, large_width=4096)
SMALL = Size(samples=6, repeats=1, depth=2, width=256, large_layers=4, large_width=1024)


@dataclass(frozen=True)
class Workbench:
    size: Size
    # Kept between runs: the environments and the networks.
    cache: Path
    scratch: Path

    def python(self, environment: str) -> Path:
        return python_for(environment, self.cache)

    def network(self, name: str) -> Path:
        """A folder with saved_model/ and float.tflite."""
        folder = self.cache / "networks" / name
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
                weights, built = Path(temporary, "weights.npz"), Path(temporary, name)
                measure(job("fetch_weights.py", name, weights, python=self.python("weights")))
                measure(
                    job("build_network.py", name, weights, built, python=self.python("converter"))
                )
                built.rename(folder)
        return folder

    def samples(self, network: str, count: int | None = None) -> Path:
        """Seeded crops of scikit-learn's two photographs. Fewer are the first of more."""
        count = count or self.size.samples
        path = self.scratch / f"{network}-{count}.npz"
        if not path.exists():
            photos, random = load_sample_images().images, np.random.default_rng(0)
            mean, std = NETWORKS[network]
            images = np.empty((count, _SIDE, _SIDE, 3), np.float32)
            for number in range(count):
                images[number] = (_crop(photos[number % len(photos)], random) - mean) / std
            np.savez(path, image=images)
        return path


def _crop(photo: np.ndarray, random: np.random.Generator) -> np.ndarray:
    side = random.integers(_SIDE // 2, min(photo.shape[:2]))
    top, left = (random.integers(size - side) for size in photo.shape[:2])
    image = Image.fromarray(photo[top : top + side, left : left + side])
    return np.asarray(image.resize((_SIDE, _SIDE)), np.float32)
