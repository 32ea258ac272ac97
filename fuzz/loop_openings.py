"""Scans of the kinds that random bodies seldom make, though the compiler has ways just for them."""

import math

from fuzz.body_moves import accumulated, apply_weights, fitted, tamed
from fuzz.draft import FLOATS, Value
from fuzz.loops import call_scan, write_moves
from fuzz.moves import binary, stencil, try_move, unary
from fuzz.nesting import Body, NestedDraft, listed


def write_stencil_loop(d: NestedDraft) -> None:
    """Write a scan in which each element needs only its neighbours, so steps can share a pass."""
    first = [d.latest(), *[d.like(d.latest())] * d.chance(0.4)]
    with d.writing(Body(d.one_of(2, 3, 4, 5, 8, 9, 11), is_scanned=True)) as body:
        body.carries = d.copies(first)
        while not try_move(d, {stencil: 1, binary: 0.1, unary: 0.1}, body.carries[0]):
            pass
        for _ in range(d.between(0, 2)):
            try_move(d, {unary: 1, binary: 3}, d.latest())
        last = fitted(d, tamed(d, d.latest()), *first[0].type)
        body.results = f"[{listed([last, *body.carries][: len(first)])}], []"
    call_scan(d, first, body, [])


def write_summing_loop(d: NestedDraft) -> None:
    """Write a scan of independent systems with sums over them, of which programs have shares."""
    dtype, rest = d.latest().dtype, d.one_of((), (), (), (2,), (3,), (6,), (17,))
    if d.chance(0.7):  # narrow types are summed in wide ones, and have no shares
        dtype = "float32" if dtype in FLOATS else "int32"
    systems = d.input((d.one_of(5, 16, 19, 37, 37, 100), *rest), dtype)
    d.largest = max(d.largest, math.prod(systems.shape))
    shapes = [d.one_of((), rest, (3, *rest)) for _ in range(d.between(1, 2))]
    first = [*(_first_total(d, shape, dtype) for shape in shapes), systems]
    with d.writing(Body(d.one_of(1, 2, 3, 5, 9), is_scanned=True)) as body:
        *totals, x = body.carries = d.copies(first)
        write_moves(d, {unary: 1, binary: 3, apply_weights: bool(rest)}, d.between(0, 1))
        y = d.recent()
        y = fitted(d, tamed(d, y), *x.type) if y.shape == x.shape else x
        # A masked lane loads zeros, and must hold something else to show in a sum.
        y = d.line(("~{} ^ {}" if dtype == "bool" else "{} + 1 - {}").format(y, d.like(x)))
        rows = [d.line(f"jnp.sum({y}, 0)")] * d.chance(0.5)
        following = [_with_a_sum(d, total, y) for total in totals]
        body.results = f"[{listed([*following, y])}], [{listed(rows)}]"
    call_scan(d, first, body, rows)


def _first_total(d: NestedDraft, shape: tuple[int, ...], dtype: str) -> Value:
    dtype = "int32" if dtype == "bool" else dtype
    return d.line(f"jnp.zeros({shape}, '{dtype}')") if d.chance(0.8) else d.input(shape, dtype)


def _with_a_sum(d: NestedDraft, total: Value, y: Value) -> Value:
    if total.ndim < y.ndim:
        return accumulated(d, total, y)
    terms = d.line(f"jnp.sum({y}, 0).astype('{total.dtype}')")
    return d.line(f"{total}.at[{d.indices((), 3)}].add({terms}, mode='clip')")
