"""Colour profiles, against their formulas, and pictures that are too large."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from envoi._pictures import parse_picture

WHITE = (0.9642, 1.0, 0.8249)
#: sRGB's red, green and blue in the XYZ of profiles.
PRIMARIES = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
LEVELS = np.arange(64, 256, 4, dtype=np.uint8).reshape(4, 4, 3)


def linear_profile(space):
    """Its values are proportional to light, and its first channel is blue and its last red."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(x * 65536) for x in values))

    line = b"curv" + bytes(8)
    tags = {b"wtpt": xyz(WHITE), b"kTRC": line}
    for letter, primary in zip((b"b", b"g", b"r"), PRIMARIES, strict=True):
        tags |= {letter + b"XYZ": xyz(primary), letter + b"TRC": line}
    table, at = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, data in tags.items():
        table += struct.pack(">4sII", name, at, len(data))
        at += len(data)
    header = struct.pack(">I4xI4s4s4s12x4s28x", at, 0x02100000, b"mntr", space, b"XYZ ", b"acsp")
    return (header + xyz(WHITE)[8:]).ljust(128, b"\0") + table + b"".join(tags.values())


def in_srgb(light):
    return 255 * (1.055 * (light / 255) ** (1 / 2.4) - 0.055)


def read(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return np.asarray(parse_picture("a", file.getvalue()))


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGB", "PNG"), ("RGB", "TIFF"), ("RGBA", "PNG"), ("P", "PNG"), ("L", "PNG")]
)
def test_an_rgb_profile_is_applied(mode, kind):
    picture = Image.fromarray(LEVELS).convert(mode, palette=Image.Palette.ADAPTIVE)
    expected = in_srgb(np.asarray(picture.convert("RGB"))[..., ::-1])
    if mode == "RGBA":
        picture.putpixel((0, 0), (9, 9, 9, 0))
        expected[0, 0] = 255
    actual = read(picture, kind, icc_profile=linear_profile(b"RGB "))
    np.testing.assert_allclose(actual, expected, atol=1.5)


@pytest.mark.parametrize("form", ["8 bits", "16 bits", "clear", "16 bits, clear"])
def test_a_grey_profile_is_applied(form):
    grey = LEVELS[..., 0]
    stored = grey.astype(np.uint16) * 257 if "16" in form else grey
    expected, options = np.dstack([in_srgb(grey)] * 3), {}
    if "clear" in form:
        expected[0, 0], options = 255, {"transparency": int(stored[0, 0])}
    actual = read(Image.fromarray(stored), icc_profile=linear_profile(b"GRAY"), **options)
    np.testing.assert_allclose(actual, expected, atol=1.5)


@pytest.mark.parametrize("profile", [b"damaged", linear_profile(b"GRAY")], ids=["damaged", "grey"])
def test_a_profile_that_cannot_be_applied_is_named(profile):
    with pytest.warns(match="'a' is taken for sRGB"):
        np.testing.assert_array_equal(read(Image.fromarray(LEVELS), icc_profile=profile), LEVELS)
    with pytest.raises(ValueError, match="its colour profile is damaged"):
        read(Image.fromarray(LEVELS).convert("CMYK"), "TIFF", icc_profile=profile)


@pytest.mark.filterwarnings("error")
def test_a_large_picture_is_described_in_our_words():
    """The files are only headers."""
    with pytest.raises(ValueError, match=r"too large, with over [\d,]+ pixels; scale it down"):
        parse_picture("a", b"P4 20000 20000 ")
    with (
        pytest.raises(OSError, match="truncated"),
        pytest.warns(match="'a' is very large, 10000 x 10000 pixels"),
    ):
        parse_picture("a", b"P4 10000 10000 ")
