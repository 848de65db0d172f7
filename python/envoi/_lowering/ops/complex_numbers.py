"""Between complex numbers and their parts."""

import dataclasses
import math

from envoi._lowering.promotion import float_type
from envoi._lowering.registry import Site, lowers
from envoi._lowering.value import Value, stack


@lowers("real")
def real_part(site: Site, x: Value) -> Value:
    return x.apply("real") if x.dtype.is_complex else x


@lowers("imag")
def imaginary_part(site: Site, x: Value) -> Value:
    return x.apply("imag")


@lowers("conj", "_conj", "conj_physical", "_conj_physical")
def conjugate(site: Site, x: Value) -> Value:
    return x.apply("conj") if x.dtype.is_complex else x


@lowers("_neg_view")
def negated_view(site: Site, x: Value) -> Value:
    return -x


@lowers("complex")
def from_parts(site: Site, real: Value, imag: Value) -> Value:
    return real.widened().apply("complex", imag)


@lowers("polar")
def from_polar(site: Site, radius: Value, angle: Value) -> Value:
    radius, angle = radius.widened(), angle.widened()
    return (radius * angle.apply("cos")).apply("complex", radius * angle.apply("sin"))


@lowers("angle")
def argument(site: Site, x: Value) -> Value:
    if x.dtype.is_complex:
        return x.apply("imag").apply("atan2", x.apply("real"))
    x = x.to(float_type(x.dtype))
    return x.is_nan().select(x, (x < 0).select(x.filled(math.pi), 0))


def as_pairs(x: Value) -> Value:
    return stack([x.apply("real"), x.apply("imag")], x.rank)


def from_pairs(x: Value) -> Value:
    return x.pick(x.rank - 1, 0).widened().apply("complex", x.pick(x.rank - 1, 1))


@lowers("view_as_real")
def view_as_real(site: Site, x: Value) -> Value:
    """Several nodes go by one name here, so that a write through the view can be undone."""
    return dataclasses.replace(as_pairs(x), op="as_pairs", inputs=[x])


@lowers("view_as_complex")
def view_as_complex(site: Site, x: Value) -> Value:
    return dataclasses.replace(from_pairs(x), op="from_pairs", inputs=[x])
