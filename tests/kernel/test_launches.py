"""Drivers: the verifier and the proofs catch faults planted in their launches."""

from dataclasses import replace

import pytest

from fusedsl.backends.cpu import scratch
from fusedsl.backends.cpu.backend import CpuBackend
from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import F32, I32
from fusedsl.ir.index import ALWAYS, Index, Var
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, Choice, Kernel, Launch, Memory, Span, TileVar
from fusedsl.kernel.printer import format_kernel
from fusedsl.kernel.proofs import UnsafeKernelError, prove
from fusedsl.kernel.verifier import verify

OLD, NEW = Buffer("old", F32, (256,), is_read_only=True), Buffer("new", F32, (256,))
PART = Var("p", 16)
AT = Index.of(PART) * 16 + Index.of(TileVar.at(0, 16, True))
LOAD = nodes.Load(F32, OLD, AT, ALWAYS)
COPY = Kernel((OLD,), (NEW,), (PART,), [LOAD, nodes.Store(NEW, AT, ALWAYS, LOAD)])
IN_PLACE = replace(COPY, aliases={OLD: NEW})
STREAMING = replace(COPY, body=[LOAD, nodes.Store(NEW, AT, ALWAYS, LOAD, streaming=64)])

X, Y = Buffer("x", F32, (4, 256), is_read_only=True), Buffer("y", F32, (4, 260))
A, B = (Buffer(name, F32, (256,), Memory.STAGED) for name in "ab")
COUNTER = Var("i", 4)
STEP = Index.of(COUNTER)
NOW, NEXT = (Choice(STEP % 2, pair) for pair in [(Span(A), Span(B)), (Span(B), Span(A))])


def driver(phase, *places):
    loop = nodes.ForLoop(COUNTER, [Launch(phase, places)], ALWAYS)
    return Kernel((X,), (Y,), (), [nodes.Allocate(A), nodes.Allocate(B), loop])


def check(kernel):
    verify(kernel)
    prove(kernel, "driver", CpuBackend.proofs)


def test_sound_drivers_pass():
    check(driver(COPY, NOW, NEXT))
    check(driver(IN_PLACE, NOW, NOW))
    check(driver(COPY, Span(X, STEP * 256), Span(Y, STEP * 260)))
    check(driver(COPY, Span(Y, STEP % 2 * 256), Span(Y, (STEP + 1) % 2 * 256)))


FAULTS = {
    "outside its": driver(COPY, Span(X, STEP * 257), NOW),
    "in one phase": driver(COPY, NOW, Span(A)),
    "may meet": driver(COPY, Span(Y, STEP * 255), Span(Y, STEP * 255 + 255)),
    "they are two": driver(IN_PLACE, NOW, NEXT),
    "misaligned": driver(STREAMING, NOW, Span(Y, STEP * 260)),
    "may be none": driver(COPY, Span(X), Choice(STEP, NOW.options)),
    "read-only": driver(COPY, NOW, Span(X)),
    "not declared": driver(COPY, NOW, Span(NEW)),
    "is needed": replace(driver(COPY, Span(n := Buffer("n", I32, (256,))), NOW), inputs=(n,)),
    "several programs": replace(driver(COPY, NOW, NEXT), grid=(PART,)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_caught(message):
    with pytest.raises((UnsafeKernelError, FusionError), match=message):
        check(FAULTS[message])


def test_buffers_of_one_launch_may_not_share_bytes(monkeypatch):
    monkeypatch.setattr(scratch, "assign_bytes", lambda *_: dict.fromkeys([A, B], range(1024)))
    with pytest.raises(UnsafeKernelError, match="share bytes"):
        check(driver(COPY, NOW, NEXT))


def test_a_driver_is_printed_with_its_phases():
    text = format_kernel(driver(COPY, Span(X, STEP * 256), NOW))
    assert "(a, b)[i % 2] = phase0(x[256*i:])" in text
    assert "\nphase0(old: float32[256]) -> (new: float32[256]), grid(p < 16):" in text
