import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from quantkit.data import DataOptions, open_dataset
from quantkit.errors import QuantkitError
from tests.data.models import fed, labels, taking

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
MODEL = taking(x=(-1, 4, 6, 3))


def save(path, pixels=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def test_subfolders_are_classes_and_stray_files_are_skipped(tmp_path):
    for name in ("dog/b.PNG", "dog/more/c.bmp", "ant/a.png", ".hidden/d.png", "__MACOSX/e.png"):
        save(tmp_path / name)
    (tmp_path / "cat").mkdir()
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    for name in ("labels.csv", "README", "dog/._b.PNG", "dog/Thumbs.db"):
        (tmp_path / name).write_text("stray")
    dataset = open_dataset(tmp_path, MODEL)
    assert_array_equal(fed(dataset), np.stack([PIXELS] * 3).astype(np.float32), strict=True)
    assert labels(dataset) == [0, 2, 2]


def test_numbered_subfolders_keep_their_numbers(tmp_path):
    for name in ("10/a.png", "2/a.png"):
        save(tmp_path / name)
    assert labels(open_dataset(tmp_path, MODEL)) == [10, 2]


def test_avif_images_are_read_among_the_others(tmp_path):
    pixels = np.broadcast_to(np.uint8([200, 100, 50]), PIXELS.shape)
    for name in ("cat/a.avif", "dog/b.png", "dog/c.AVIF"):
        save(tmp_path / name, pixels)
    dataset = open_dataset(tmp_path, MODEL)
    assert labels(dataset) == [0, 1, 1]
    assert_allclose(fed(dataset), [pixels] * 3, atol=3)


def test_subfolders_that_differ_only_in_spelling_are_warned_of(tmp_path):
    for name in ("big dog/a.png", "Big  Dog/a.png"):
        save(tmp_path / name)
    dataset = open_dataset(tmp_path, MODEL)
    assert labels(dataset) == [0, 1] and "'Big  Dog', 'big dog'" in dataset.notes[0]


def test_grey_alpha_deep_and_rotated_images(tmp_path):
    grey = PIXELS[..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "a.png", grey)
    save(tmp_path / "b.png", grey.astype(np.uint16) * 257)
    save(tmp_path / "c.png", np.dstack([PIXELS, grey]))
    save(tmp_path / "d.png", np.rot90(PIXELS), exif=exif)
    expected = [np.dstack([grey] * 3)] * 2 + [PIXELS] * 2
    assert_array_equal(fed(open_dataset(tmp_path, MODEL)), expected)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 3, 4, 6), PIXELS.transpose(2, 0, 1)[None]),
        ((4, 6, 3), PIXELS),
        ((1, -1, -1, 3), PIXELS[None]),
        ((1, 4, 4, 3), PIXELS[None, :, 1:5]),
        ((1, 4, 6), np.asarray(Image.fromarray(PIXELS).convert("L"))[None]),
    ],
)
def test_the_input_decides_the_layout(tmp_path, shape, expected):
    (sample,) = open_dataset(save(tmp_path / "a.png"), taking("uint8", x=shape))
    assert_array_equal(sample.feed["x"], expected, strict=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (DataOptions(preset="unit"), PIXELS / 255),
        (DataOptions(mean=(127.5,), std=(127.5,)), PIXELS / 127.5 - 1),
        (DataOptions(mean=(0.5,), std=(0.5,)), PIXELS / 127.5 - 1),
        (DataOptions(preset="caffe", crop="none"), PIXELS[..., ::-1] - [103.939, 116.779, 123.68]),
        (
            DataOptions(preset="imagenet", resize=4),
            (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
        ),
    ],
)
def test_normalization(tmp_path, options, expected):
    dataset = open_dataset(save(tmp_path / "a.png"), MODEL, options)
    assert_allclose(fed(dataset)[0], expected, atol=1e-4)
    assert dataset.notes == []


def test_resizing_then_cropping_matches_doing_so_in_two_steps(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    path, model = save(tmp_path / "a.png", pixels), taking(x=(1, 28, 28, 3))
    resized = np.asarray(Image.fromarray(pixels).resize((48, 32), Image.Resampling.BILINEAR))
    for options in (DataOptions(resize=32), DataOptions("mobilenet", mean=(0,), std=(1,))):
        assert_allclose(fed(open_dataset(path, model, options))[0], resized[2:30, 10:38], atol=1)


def test_assumptions_are_noted(tmp_path):
    assert "0 to 255" in open_dataset(save(tmp_path / "a.png"), MODEL).notes[0]
    assert "preset had no effect" in open_dataset(PIXELS, MODEL, DataOptions("unit")).notes[0]


def test_an_unreadable_image_is_named(tmp_path):
    content = save(tmp_path / "a.jpg", np.tile(PIXELS, (40, 40, 1))).read_bytes()
    for damaged in (b"", b"<html>", content[:-500]):
        (tmp_path / "b.jpg").write_bytes(damaged)
        with pytest.raises(QuantkitError, match=r"Cannot read .*b\.jpg"):
            list(open_dataset(tmp_path, MODEL))


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, side):
    content = bytearray(save(tmp_path / "a.png").read_bytes())
    struct.pack_into(">II", content, 16, side, side)
    struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(QuantkitError, match=r"a\.png: .* limit of 128,000,000 pixels"):
        open_dataset(tmp_path, MODEL)


def test_a_model_that_takes_no_image(tmp_path):
    with pytest.raises(QuantkitError, match=r"is an image.* takes 'x' \(float32 \[1, 72\]\)"):
        open_dataset(save(tmp_path / "a.png"), taking(x=(1, 72)))
