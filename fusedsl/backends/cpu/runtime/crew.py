"""The LLVM IR of a *crew*: the threads that share the phases of one call.

The calling thread leads, and each helper from XLA's pool has a seat. To launch a phase, the leader
deals its programs out to the seats, in runs. A worker claims those of its own seat from the front,
so it works on the same data at every step, and then those of the other seats from the back.

The leader waits only for programs that have been claimed, and so never for an absent helper. A
helper that finds no work yields its core, and in the end leaves its seat, for which the leader asks
again when it has work. A helper may outlive the call, so a crew is counted by references.
"""

import time

from fusedsl.backends.cpu.host import Host
from fusedsl.backends.cpu.runtime import ffi
from fusedsl.backends.cpu.runtime.ffi import XLA, Layout
from fusedsl.machine.facts import LINE_BYTES

# A spin takes some 20 ns. These are guesses: a wait between two phases should end before the first
# yield, and a helper should stay for a hundred times as long as it takes to fetch another.
_IDLE_SPINS, _IDLE_YIELDS = 512, 32
_LEADER_SPINS = 4096  # to yield may cost the leader its core for milliseconds
_FAIR_WAIT = 4  # times as long as it has worked, which programs of unequal length may cause
_RESPITE, _LONGEST_RESPITE = 16, 10**8  # times a stall, and in nanoseconds
_CLOCK = time.CLOCK_MONOTONIC

_APART = 128  # bytes between words that different threads write: lines are fetched in pairs
_CLOSED = -1  # as a share it is empty too

# A share has the end of its run in the high half, and the start in the low half.
_SEAT = ("share", "program", "buffers", "scratch", "scratch_bytes", "crew", "number")
_OWN = Layout(
    {f"Seat.{field}": 8 * word for word, field in enumerate(_SEAT)}
    | {"Seat.is_taken": LINE_BYTES}  # the leader reads this while the helper has the first line
    | {"Crew.size": 0, "Crew.frame": 8, "Crew.references": 16, "Crew.share": 24}
    | {"Crew.finished": _APART, "Crew.seats": 2 * _APART}
)

_PHASE = "ptr %crew, ptr %program, ptr %buffers, ptr %scratch, i64 %bytes, i64 %programs"


def launch_ir() -> str:
    """Write `@launch`, for a driver's own module. `%scratch` has `%bytes` for each core.

    It runs all programs of a phase: with the crew if there is one and it is willing, or else alone.
    """
    one = "call void %program(ptr %buffers, ptr %scratch, i64 %i)"
    return f"""
define internal void @launch({_PHASE}) noinline {{
  %is_alone = icmp eq ptr %crew, null
  br i1 %is_alone, label %entry, label %offer
offer:
  {_OWN.load("%share", "ptr", "%crew", "Crew.share")}
  %is_shared = call i1 %share({_PHASE})
  br i1 %is_shared, label %done, label %entry
entry:
  {ffi.for_each("%programs", one)}
  ret void
}}"""


def crew_ir(cpu: Host) -> str:
    """Write `@open_crew`, `@close_crew` and all that a crew does, for the dispatcher's module."""
    pause = fence = ""
    if cpu.is_x86:  # where a release omits non-temporal stores
        pause, fence = "call void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse.sfence()"
    elif "neon" in cpu.features:
        pause = "call void @llvm.aarch64.isb(i32 15)"
    leading = [_open(), _close(), _share(fence), _crowding(), _deal(), _await(pause)]
    leave = _OWN.define_release("leave", "Crew")
    return "\n".join([_seat(), *leading, _drain(fence), _claim(), _attend(pause), leave])


def _seat() -> str:
    return f"""
define internal ptr @seat(ptr %crew, i64 %number) {{
  {_OWN.address("%seats", "%crew", "Crew.seats")}
  %seat = getelementptr [{_APART} x i8], ptr %seats, i64 %number
  ret ptr %seat
}}"""


def _open() -> str:
    """Return a crew of up to `%most` workers. Without helpers or memory it is null."""
    crew = {"size": "i64 %size", "frame": "ptr %frame", "references": "i64 1", "finished": "i64 0"}
    seat = {"share": "i64 0", "is_taken": "i64 0", "crew": "ptr %crew", "number": "i64 %i"}
    fill = f"%seat = call ptr @seat(ptr %crew, i64 %i)\n{_OWN.store('%seat', 'Seat', **seat)}"
    return f"""
define internal ptr @open_crew(ptr %frame, i64 %most) {{
  %is_wanted = icmp ugt i64 %most, 1
  br i1 %is_wanted, label %count, label %none
count:
  %threads = call i64 @pool_threads(ptr %frame)
  %size = call i64 @llvm.umin(i64 %most, i64 %threads)
  %has_helpers = icmp ugt i64 %size, 1
  br i1 %has_helpers, label %allocate, label %none
allocate:
  %seat_bytes = mul i64 %size, {_APART}
  %bytes = add i64 %seat_bytes, {_OWN.offsets["Crew.seats"]}
  %crew = call ptr @aligned_alloc(i64 {_APART}, i64 %bytes)
  %allocated = icmp ne ptr %crew, null
  br i1 %allocated, label %entry, label %none
entry:
  {_OWN.store("%crew", "Crew", **crew, share="ptr @share_phase")}
  {ffi.for_each("%size", fill)}
  ret ptr %crew
none:
  ret ptr null
}}"""


def _close() -> str:
    dismiss = f"""
  %seat = call ptr @seat(ptr %crew, i64 %i)
  store atomic i64 {_CLOSED}, ptr %seat monotonic, align 8"""
    return f"""
define internal void @close_crew(ptr %crew) {{
  %exists = icmp ne ptr %crew, null
  br i1 %exists, label %entry, label %none
entry:
  {_OWN.load("%size", "i64", "%crew", "Crew.size")}
  {ffi.for_each("%size", dismiss)}
  call void @leave(ptr %crew)
  ret void
none:
  ret void
}}"""


def _share(fence: str) -> str:
    """Run a phase with helpers, or return false if none is to be used."""
    return f"""
define internal i1 @share_phase({_PHASE}) {{
  {_OWN.load("%size", "i64", "%crew", "Crew.size")}
  %start = call i64 @now()
  %allowed = call i64 @allowed_workers(i64 %start)
  %wanted = call i64 @llvm.umin(i64 %size, i64 %programs)
  %used = call i64 @llvm.umin(i64 %wanted, i64 %allowed)
  %has_helpers = icmp ugt i64 %used, 1
  br i1 %has_helpers, label %together, label %alone
alone:
  ret i1 false
together:
  {fence}
  call void @deal({_PHASE}, i64 %used)
  %own = call i64 @drain(ptr %crew, i64 0)
  %others = sub i64 %programs, %own
  %idle = call i64 @now()
  %has_yielded = call i1 @await_helpers(ptr %crew, i64 %others)
  br i1 %has_yielded, label %judge, label %end
judge:
  call void @note_wait(i64 %used, i64 %start, i64 %idle)
  br label %end
end:
  ret i1 true
}}"""


def _crowding() -> str:
    """Halve all crews for a while, after a leader has waited much longer than it worked.

    The system has then taken a helper's core in the middle of a program, and will do so again.
    """
    return f"""
@crowded.workers = internal global i64 1
@crowded.until = internal global i64 0
declare i32 @clock_gettime(i32, ptr)
define internal i64 @now() {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 {_CLOCK}, ptr %time)
  %nanoseconds.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %nanoseconds = load i64, ptr %nanoseconds.at
  %whole = mul i64 %seconds, {10**9}
  %now = add i64 %whole, %nanoseconds
  ret i64 %now
}}
define internal i64 @allowed_workers(i64 %now) {{
  %until = load atomic i64, ptr @crowded.until monotonic, align 8
  %workers = load atomic i64, ptr @crowded.workers monotonic, align 8
  %is_crowded = icmp slt i64 %now, %until
  %allowed = select i1 %is_crowded, i64 %workers, i64 -1
  ret i64 %allowed
}}
define internal void @note_wait(i64 %used, i64 %start, i64 %idle) {{
  %now = call i64 @now()
  %worked = sub i64 %idle, %start
  %waited = sub i64 %now, %idle
  %fair = mul i64 %worked, {_FAIR_WAIT}
  %is_stall = icmp sgt i64 %waited, %fair
  br i1 %is_stall, label %narrow, label %done
narrow:
  %half = lshr i64 %used, 1
  %due = mul i64 %waited, {_RESPITE}
  %respite = call i64 @llvm.smin(i64 %due, i64 {_LONGEST_RESPITE})
  %until = add i64 %now, %respite
  store atomic i64 %half, ptr @crowded.workers monotonic, align 8
  store atomic i64 %until, ptr @crowded.until monotonic, align 8
  br label %done
done:
  ret void
}}"""


def _deal() -> str:
    """Give each seat its run of programs, and ask for a helper wherever one is missing."""
    phase = {x: f"ptr %{x}" for x in ("program", "buffers", "scratch")}
    post = ffi.call_xla(
        "ThreadPool_Schedule", ctx="ptr %context", task="ptr @attend", data="ptr %seat"
    )
    one = f"""
  %seat = call ptr @seat(ptr %crew, i64 %i)
  %before = mul i64 %i, %programs
  %start = udiv i64 %before, %used
  %through = add i64 %before, %programs
  %end = udiv i64 %through, %used
  %high = shl i64 %end, 32
  %share = or i64 %high, %start
  {_OWN.store("%seat", "Seat", **phase, scratch_bytes="i64 %bytes")}
  store atomic i64 %share, ptr %seat release, align 8
  call void @fill_seat(ptr %crew, ptr %seat, i64 %i)"""
    return f"""
define internal void @deal({_PHASE}, i64 %used) {{
entry:
  {ffi.for_each("%used", one)}
  ret void
}}
define internal void @fill_seat(ptr %crew, ptr %seat, i64 %number) {{
  {_OWN.address("%is_taken.at", "%seat", "Seat.is_taken")}
  %is_taken = load atomic i64, ptr %is_taken.at acquire, align 8
  %is_free = icmp eq i64 %is_taken, 0
  %is_helpers = icmp ne i64 %number, 0
  %is_missing = and i1 %is_free, %is_helpers
  br i1 %is_missing, label %ask, label %done
ask:
  store atomic i64 1, ptr %is_taken.at monotonic, align 8
  call void @ask_for_helper(ptr %crew, ptr %seat)
  br label %done
done:
  ret void
}}
define internal void @ask_for_helper(ptr %crew, ptr %seat) noinline {{
  {_OWN.address("%references", "%crew", "Crew.references")}
  atomicrmw add ptr %references, i64 1 monotonic
  {_OWN.load("%frame", "ptr", "%crew", "Crew.frame")}
  {XLA.load("%context", "ptr", "%frame", "CallFrame.ctx")}
  {post}
  ret void
}}"""


def _await(pause: str) -> str:
    """Wait until helpers have finished so many programs, and tell whether that took long."""
    return f"""
define internal i1 @await_helpers(ptr %crew, i64 %programs) {{
entry:
  {_OWN.address("%finished.at", "%crew", "Crew.finished")}
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [%spins.next, %spin], [0, %yield]
  %has_yielded = phi i1 [false, %entry], [%has_yielded, %spin], [true, %yield]
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %complete = icmp eq i64 %finished, %programs
  br i1 %complete, label %done, label %spin
spin:
  {pause}
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins.next, {_LEADER_SPINS}
  br i1 %patient, label %poll, label %yield
yield:  ; the awaited helper may need this very core
  call i32 @sched_yield()
  br label %poll
done:
  store atomic i64 0, ptr %finished.at monotonic, align 8
  ret i1 %has_yielded
}}"""


def _drain(fence: str) -> str:
    """Run all that worker `%number` can claim, and count it. A helper reports each program.

    A claim may be on a later phase than the worker last saw, so it reads the phase only after that.
    """
    return f"""
define internal i64 @drain(ptr %crew, i64 %number) {{
entry:
  {_OWN.load("%size", "i64", "%crew", "Crew.size")}
  {_OWN.address("%finished", "%crew", "Crew.finished")}
  %leads = icmp eq i64 %number, 0
  br label %claim
claim:
  %from = phi i64 [%number, %entry], [%from, %run], [%from, %report], [%from.next, %move]
  %count = phi i64 [0, %entry], [%count.next, %run], [%count.next, %report], [%count, %move]
  %seat = call ptr @seat(ptr %crew, i64 %from)
  %is_own = icmp eq i64 %from, %number
  %id = call i64 @claim(ptr %seat, i1 %is_own)
  %claimed = icmp sge i64 %id, 0
  br i1 %claimed, label %run, label %move
run:
  {_OWN.load("%program", "ptr", "%seat", "Seat.program")}
  {_OWN.load("%buffers", "ptr", "%seat", "Seat.buffers")}
  {_OWN.load("%all_scratch", "ptr", "%seat", "Seat.scratch")}
  {_OWN.load("%scratch_bytes", "i64", "%seat", "Seat.scratch_bytes")}
  %offset = mul i64 %number, %scratch_bytes
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  call void %program(ptr %buffers, ptr %scratch, i64 %id)
  %count.next = add i64 %count, 1
  br i1 %leads, label %claim, label %report
report:
  {fence}
  atomicrmw add ptr %finished, i64 1 release
  br label %claim
move:
  %after = add i64 %from, 1
  %wraps = icmp eq i64 %after, %size
  %from.next = select i1 %wraps, i64 0, i64 %after
  %is_round = icmp eq i64 %from.next, %number
  br i1 %is_round, label %done, label %claim
done:
  ret i64 %count
}}"""


def _claim() -> str:
    """Take the first or the last program of a seat's share. Return -1 if it has none."""
    return f"""
define internal i64 @claim(ptr %seat, i1 %first) {{
entry:
  br label %look
look:
  %share = load atomic i64, ptr %seat monotonic, align 8
  %start = and i64 %share, {2**32 - 1}
  %end = lshr i64 %share, 32
  %has_any = icmp ult i64 %start, %end
  br i1 %has_any, label %take, label %none
take:
  %change = select i1 %first, i64 1, i64 {-(2**32)}
  %rest = add i64 %share, %change
  %outcome = cmpxchg weak ptr %seat, i64 %share, i64 %rest acquire monotonic
  %is_taken = extractvalue {{i64, i1}} %outcome, 1
  br i1 %is_taken, label %taken, label %look
taken:
  %last = sub i64 %end, 1
  %id = select i1 %first, i64 %start, i64 %last
  ret i64 %id
none:
  ret i64 -1
}}"""


def _attend(pause: str) -> str:
    """Write a helper's task: it watches its seat until the crew is closed, or has long no work."""
    return f"""
define internal void @attend(ptr %seat) {{
entry:
  {_OWN.load("%crew", "ptr", "%seat", "Seat.crew")}
  {_OWN.load("%number", "i64", "%seat", "Seat.number")}
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [0, %work], [%spins.next, %spin], [%spins.next, %yield]
  call void @llvm.prefetch(ptr %seat, i32 1, i32 3, i32 1)  ; so that a claim finds the line its own
  %share = load atomic i64, ptr %seat monotonic, align 8
  %start = and i64 %share, {2**32 - 1}
  %end = lshr i64 %share, 32
  %has_any = icmp ult i64 %start, %end
  br i1 %has_any, label %work, label %idle
work:
  call i64 @drain(ptr %crew, i64 %number)
  br label %poll
idle:
  %is_open = icmp ne i64 %share, {_CLOSED}
  %is_patient = icmp ult i64 %spins, {_IDLE_SPINS * _IDLE_YIELDS}
  %stays = and i1 %is_open, %is_patient
  br i1 %stays, label %spin, label %go
spin:
  {pause}
  %spins.next = add i64 %spins, 1
  %since_yield = urem i64 %spins.next, {_IDLE_SPINS}
  %yields = icmp eq i64 %since_yield, 0
  br i1 %yields, label %yield, label %poll
yield:
  call i32 @sched_yield()
  br label %poll
go:
  {_OWN.address("%is_taken", "%seat", "Seat.is_taken")}
  store atomic i64 0, ptr %is_taken release, align 8
  call void @leave(ptr %crew)
  ret void
}}"""
