"""Writes programs with loops and branches, whose bodies are made by the usual moves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from fuzz import body_moves
from fuzz.body_moves import accumulated, draw_noise, fitted, merged
from fuzz.draft import KEY, NOT_FOR_THIS, Value
from fuzz.moves import MOVES, binary, try_move, unary
from fuzz.nesting import Body, NestedDraft, listed

DEEPEST = 3
MOST_RUNS = 36  # of one line, since the reference takes a step at a time
MOST_LINES = 22  # after which no further loop begins, since a long program is slow to compile
STEPS = [0, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 5, 6, 7, 8, 9, 17, 33]
BODY_MOVES: dict[Callable[[Any, Value], str], float] = {
    **MOVES,
    unary: 14,
    binary: 30,
    body_moves.factorize: 3,
    body_moves.update_carry: 16,
    body_moves.read_carry: 8,
    body_moves.use_counter: 5,
    body_moves.apply_weights: 6,
}


def write_loops(d: NestedDraft) -> None:
    """Write one loop or two, with work before, between and after."""
    write_moves(d, MOVES, d.one_of(0, 0, 1))
    while not _try_region(d):
        pass
    if len(d.lines) < MOST_LINES and d.chance(0.25):
        write_moves(d, MOVES, d.one_of(0, 1))
        _try_region(d)
    write_moves(d, MOVES, d.one_of(0, 0, 1))


def write_moves(d: NestedDraft, moves: Mapping[Any, float], count: int) -> None:
    for _ in range(count):
        for _ in range(5):  # an array may be too large for nearly all moves
            if try_move(d, moves, d.recent()):
                break


def _try_region(d: NestedDraft) -> bool:
    kinds = [_scan] * 5 + [_fori_loop] * 2 + [_while_loop] * 3 * d.has_while
    kinds += [_branch] * (5 if d.bodies else 1)
    with suppress(*NOT_FOR_THIS):
        d.one_of(*kinds)(d, _first_carries(d))
        return True
    return False


def _first_carries(d: NestedDraft) -> list[Value]:
    """Draw what a loop starts from. Carries of one type can swap, and may be one array."""
    x = d.recent()
    carries = [x if x.size <= d.largest else d.like(x, d.shape(d.between(0, 2)))]
    for _ in range(d.one_of(0, 0, 1, 1, 1, 2, 3)):
        carries.append(_another_carry(d, carries[0]))
    if d.chance(0.06):
        key = d.new_value((), KEY)
        d.lines.append(f"{key} = jax.random.key({d.input((), 'int32')})")
        carries.append(key)
    return carries


def _another_carry(d: NestedDraft, x: Value) -> Value:
    if d.chance(0.55):
        return d.one_of(x, d.like(x)) if d.chance(0.3) else d.like(x)
    shape = d.one_of((), x.shape[1:], x.shape[:-1], x.shape)
    dtype = x.dtype if d.chance(0.7) else d.dtype()
    return d.line(f"jnp.zeros({shape}, '{dtype}')") if d.chance(0.4) else d.input(shape, dtype)


def _draw_steps(d: NestedDraft) -> int:
    return d.one_of(*(n for n in STEPS if n * d.runs <= MOST_RUNS))


def _write_step(d: NestedDraft, first: Sequence[Value]) -> list[Value]:
    """Write the open body's lines, and return its next carries."""
    body = d.bodies[-1]
    body.carries = d.copies(first[::-1])[::-1]  # the moves prefer late values
    if first[-1].dtype == KEY:
        draw_noise(d, d.recent())
    is_outermost = len(d.bodies) == 1
    write_moves(d, BODY_MOVES, d.between(1, 3) if is_outermost else d.between(0, 2))
    has_room = len(d.bodies) < DEEPEST and len(d.lines) < MOST_LINES
    if has_room and d.chance(0.3) and _try_region(d):
        write_moves(d, BODY_MOVES, d.between(0, 1))
    return _next_carries(d, body)


def _next_carries(d: NestedDraft, body: Body) -> list[Value]:
    """Choose the next carries, from as many of the values that nothing reads as may be."""
    following = [body.updated.get(carry, carry) for carry in body.carries]
    loose = [x for x in d.unread(body.start) if x not in following and x.dtype != KEY]
    places = [n for n, carry in enumerate(body.carries) if carry.dtype != KEY]
    for place in (n for n in places if body.carries[n] not in body.updated):
        carry = body.carries[place]
        alike = [x for x in (*body.carries, *following) if x.type == carry.type]
        if carry.ndim < following[0].ndim and carry.dtype != "bool" and d.chance(0.5):
            following[place] = accumulated(d, carry, following[0])
        elif d.chance(0.3 if place else 0.08):  # it passes through, swaps, aliases or starts anew
            following[place] = d.one_of(*alike) if d.chance(0.85) else d.like(carry)
        else:
            following[place] = merged(d, carry, loose.pop() if loose else d.recent())
    for y in [] if body.is_scanned and d.chance(0.7) else loose[-2:]:
        place = d.one_of(*places)
        following[place] = merged(d, following[place], y)
    pairs = [(a, b) for a in places for b in places[:a] if following[a].type == following[b].type]
    if pairs and d.chance(0.3):
        a, b = d.one_of(*pairs)
        following[a], following[b] = following[b], following[a]
    return following


def _finish(d: NestedDraft, first: Sequence[Value], call: str, form: str = "[{}]") -> None:
    """Write the line that calls a loop or a branch. `form` is its left side, but the carries."""
    last = d.copies(first[::-1])[::-1]
    d.lines.append(f"{form.format(listed(last))} = {call}")
    if last[-1].dtype == KEY:
        d.lines.append(f"{d.new_value((2,), 'uint32')} = jax.random.key_data({last[-1]})")


def _scan(d: NestedDraft, first: Sequence[Value]) -> None:
    stacks = [x for x in d.values.values() if x.ndim and 0 < x.shape[0] * d.runs <= MOST_RUNS]
    scanned = stacks[-1] if stacks and d.chance(0.3) else None
    steps = scanned.shape[0] if scanned else _draw_steps(d)
    with d.writing(Body(steps, is_scanned=True)) as body:
        if scanned:
            d.row_of(scanned, body)
        body.counter = d.new_value((), "int32") if d.chance(0.4) else None
        following = _write_step(d, first)
        rows = _rows_to_stack(d, body, following)
        body.results = f"[{listed(following)}], [{listed(rows)}]"
    call_scan(d, first, body, rows)


def call_scan(d: NestedDraft, first: Sequence[Value], body: Body, rows: Sequence[Value]) -> None:
    steps, options = body.steps, d.one_of("", "", ", reverse=True")
    options += d.one_of(", unroll=2", ", unroll=3", ", unroll=True") if d.chance(0.15) else ""
    given = list(map(str, body.rows.values()))
    step = f"lambda c, x: {body.name}(*c, *x)"
    if body.counter:
        given.insert(0, f"jnp.arange({steps}, dtype='int32')")
        step = f"lambda c, x: {body.name}(x[0], *c, *x[1:])"
    call = f"lax.scan({step}, [{listed(first)}], [{', '.join(given)}], {steps}{options})"
    stacked = [d.new_value((steps, *x.shape), x.dtype) for x in rows]
    _finish(d, first, call, f"[{{}}], [{listed(stacked)}]")


def _rows_to_stack(d: NestedDraft, body: Body, following: Sequence[Value]) -> list[Value]:
    rows = [x for x in d.unread(body.start) if x not in following and x.dtype != KEY][-3:]
    carries = [x for x in (*body.carries, *following) if x.dtype != KEY]
    if d.chance(0.35):
        rows.append(d.one_of(*carries, *body.rows))
    if (x := d.one_of(*carries)).ndim and d.chance(0.2):  # over what may be an independent axis
        rows.append(d.line(f"jnp.sum({x}, {d.axes(x)})"))
    return rows


def _write_counted_body(d: NestedDraft, first: Sequence[Value], steps: int) -> Body:
    with d.writing(Body(steps)) as body:
        body.counter = d.new_value((), "int32")
        body.results = f"[{listed(_write_step(d, first))}]"
    return body


def _bound(d: NestedDraft, steps: int) -> str:
    """Write a number of at most `steps` that comes from data, or from an outer loop's counter."""
    return f"jnp.clip({d.indices((), steps + 1)}.astype('int32'), -1, {steps})"


def _fori_loop(d: NestedDraft, first: Sequence[Value]) -> None:
    steps = _draw_steps(d)
    low, high = f"np.int32({d.one_of(0, 0, 0, 1)})", f"np.int32({steps})"
    options = d.one_of("", "", "", "", ", unroll=2")
    if d.has_while and d.chance(0.5):
        options, bound = "", _bound(d, steps)
        low, high = d.one_of((low, bound), (low, bound), (bound, high))
    step = f"lambda i, c: {_write_counted_body(d, first, steps).name}(i, *c)"
    _finish(d, first, f"lax.fori_loop({low}, {high}, {step}, [{listed(first)}]{options})")


def _while_loop(d: NestedDraft, first: Sequence[Value]) -> None:
    steps = _draw_steps(d)
    most = _bound(d, steps) if d.chance(0.6) else steps
    with d.writing(Body(1)) as test:
        test.counter, test.carries = d.new_value((), "int32"), d.copies(first)
        test.results = f"{test.counter} < {most}"
        if d.chance(0.7):  # the first step is mostly taken, so that few loops do nothing
            either = f"{_predicate(d)} | ({test.counter} < {d.one_of(0, 1, 1, 2)})"
            test.results = f"({test.results}) & ({either})"
    body = _write_counted_body(d, first, steps)
    functions = f"lambda c: {test.name}(*c), lambda c: [c[0] + 1, *{body.name}(*c)]"
    call = f"lax.while_loop({functions}, [np.int32(0), {listed(first)}])"
    _finish(d, first, call, f"[{d.new_value((), 'int32')}, {{}}]")


def _predicate(d: NestedDraft) -> Value:
    x = d.recent()
    x = fitted(d, x, (), x.dtype)
    return d.line(f"{x} {d.one_of('<', '>', '>=')} {d.one_of(0, 1, d.like(x))}")


def _branch(d: NestedDraft, first: Sequence[Value]) -> None:
    count = d.one_of(1, 2, 3, 4) if (is_switch := d.chance(0.35)) else 2
    if is_switch:
        which = d.indices((), count)
    else:
        which = _predicate(d) if d.chance(0.6) else d.line(f"{d.indices((), 4)} % 2 == 0")
    names = []
    for _ in range(count):
        with d.writing(Body(1)) as body:
            if is_empty := d.chance(0.25):
                body.carries = d.copies(first)
            body.results = f"[{listed(body.carries if is_empty else _write_step(d, first))}]"
        names.append(body.name)
    functions = f"[{', '.join(names)}]" if is_switch else ", ".join(names)
    name = "switch" if is_switch else "cond"
    _finish(d, first, f"lax.{name}({which}, {functions}, {listed(first)})")
