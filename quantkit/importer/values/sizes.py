"""Arithmetic on sizes that are known only at run time.

A size is an int or a polynomial in unknowns. Equal expressions compare equal, which is what lets
the importer fold shape arithmetic and prove where a reshape's -1 goes.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from weakref import WeakValueDictionary


@dataclass(eq=False)
class Unknown:
    """The result of `op` on two sizes, or else a number that is read from `source`."""

    least: int | None
    op: str | None = None
    operands: Shape = ()
    source: Any = None
    serial: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True)
class Symbolic:
    """A sum of products of unknowns, each with a coefficient. The constant term has no factors."""

    terms: tuple[tuple[Factors, int], ...]

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _sum((f + g, a * b) for f, a in self.terms for g, b in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        return "?"


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]
Factors: TypeAlias = tuple[Unknown, ...]
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "FLOOR_DIV": operator.floordiv,
    "MINIMUM": min,
    "MAXIMUM": max,
}
_DERIVED: WeakValueDictionary[tuple[str, Shape], Unknown] = WeakValueDictionary()


def unknown(least: int | None = 0) -> Symbolic:
    """A new size. Its source is the first tensor that is made with it."""
    return Symbolic((((Unknown(least),), 1),))


def as_unknown(size: Size) -> Unknown | None:
    match _terms(size):
        case (((only,), 1),):
            return only
    return None


def unknowns(size: Size) -> list[Unknown]:
    return [factor for factors, _ in _terms(size) for factor in factors]


def depends_on_data(size: Size) -> bool:
    """Whether it depends on an integer in a tensor, rather than only on the sizes of tensors."""
    return any(
        any(map(depends_on_data, part.operands)) if part.op else part.least is None
        for part in unknowns(size)
    )


def is_static(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, Symbolic) for size in sizes)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def lower_bound(size: Size) -> int | None:
    total = 0
    for factors, coefficient in _terms(size):
        bounds = [factor.least for factor in factors if factor.least is not None]
        if factors and (coefficient < 0 or len(bounds) < len(factors) or min(bounds) < 0):
            return None
        total += coefficient * math.prod(bounds)
    return total


def at_least(a: Size, b: Size) -> bool:
    """Whether a >= b is certain."""
    bound = lower_bound(a - b)
    if bound is not None and bound >= 0:
        return True
    high, low = as_unknown(a), as_unknown(b)
    return bool(
        (high and high.op == "MAXIMUM" and b in high.operands)
        or (low and low.op == "MINIMUM" and a in low.operands)
    )


def assume_positive(size: Size) -> None:
    """Record that the model cannot run unless `size` is 1 or more."""
    match _terms(size):
        case (((), offset), ((only,), 1)):
            only.least = max(only.least or 0, 1 - offset)


def minimum(a: Size, b: Size) -> Size:
    if at_least(a, b) or at_least(b, a):
        return b if at_least(a, b) else a
    bounds = [bound for bound in map(lower_bound, (a, b)) if bound is not None]
    return _derived("MINIMUM", a, b, min(bounds) if len(bounds) == 2 else None)


def maximum(a: Size, b: Size) -> Size:
    if at_least(a, b) or at_least(b, a):
        return a if at_least(a, b) else b
    bounds = [bound for bound in map(lower_bound, (a, b)) if bound is not None]
    return _derived("MAXIMUM", a, b, max(bounds, default=None))


def ceil_divide(size: Size, divisor: int) -> Size:
    return (size + divisor - 1) // divisor


def evaluate(size: Size, numbers: dict[Unknown, int]) -> int | None:
    """A size's value, if `numbers` settles it. What is worked out on the way is added to them."""
    for part in unknowns(size):
        if part not in numbers:
            a, b = [evaluate(operand, numbers) for operand in part.operands] or (None, None)
            if a is None or b is None or (part.op == "FLOOR_DIV" and b == 0):
                return None
            numbers[part] = _OPERATIONS[str(part.op)](a, b)
    return sum(c * math.prod(numbers[factor] for factor in factors) for factors, c in _terms(size))


def _terms(size: Size) -> tuple[tuple[Factors, int], ...]:
    return size.terms if isinstance(size, Symbolic) else (((), int(size)),)


def _sum(terms: Iterable[tuple[Factors, int]]) -> Size:
    totals: Counter[Factors] = Counter()
    for factors, coefficient in terms:
        totals[tuple(sorted(factors, key=lambda factor: factor.serial))] += coefficient
    kept = [term for term in totals.items() if term[1]]
    if not any(factors for factors, _ in kept):
        return totals[()]
    return Symbolic(tuple(sorted(kept, key=lambda term: [factor.serial for factor in term[0]])))


def _floor_divide(a: Size, b: Size) -> Size:
    if not isinstance(b, Symbolic) and b > 0:
        whole = _sum((factors, coefficient // b) for factors, coefficient in _terms(a))
        rest = a - whole * b
        if not isinstance(rest, Symbolic):
            return whole
        offset = dict(rest.terms).get((), 0)
        inner = as_unknown(rest - offset)
        step = inner.operands[1] if inner and inner.op == "FLOOR_DIV" else None
        if inner and isinstance(step, int) and step > 0:
            # One division for a whole chain of strided layers.
            return whole + (inner.operands[0] + offset * step) // (step * b)
        bound = lower_bound(rest)
        return whole + _derived("FLOOR_DIV", rest, b, None if bound is None else bound // b)
    exact = _exact_quotient(a, b)
    if exact is not None:
        return exact
    return _derived("FLOOR_DIV", a, b, 0 if at_least(a, 0) and at_least(b, 0) else None)


def _exact_quotient(a: Size, b: Size) -> Size | None:
    """Long division, if it leaves no remainder."""

    def leading(size: Size) -> tuple[Factors, int]:
        return max(_terms(size), key=lambda term: (len(term[0]), [f.serial for f in term[0]]))

    divisor, scale = leading(b)
    quotient: Size = 0
    while a != 0:
        factors, coefficient = leading(a)
        if coefficient % scale or Counter(divisor) - Counter(factors):
            return None
        left = tuple((Counter(factors) - Counter(divisor)).elements())
        step = _sum([(left, coefficient // scale)])
        quotient, a = quotient + step, a - step * b
    return quotient


def _derived(op: str, a: Size, b: Size, least: int | None) -> Symbolic:
    result = _DERIVED.setdefault((op, (a, b)), Unknown(least, op, (a, b)))
    return Symbolic((((result,), 1),))
