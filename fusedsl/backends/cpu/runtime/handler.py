"""The LLVM IR that stands between XLA's foreign function interface and a kernel's programs.

The dispatcher is compiled once for each process. Each kernel adds only a constant *plan* and a
one-line handler that passes it to the dispatcher, so it pays for compiling its own code alone.

One call of a kernel is a *job*: a counter from which the calling thread and helpers from XLA's
pool claim programs. A helper may start after the call has returned, so a shared job is counted by
references, and a worker touches buffers and scratch only after it has claimed a program.

A kernel with phases has one program, which shares each phase with a crew: see `crew.py`.
"""

import mmap
from dataclasses import dataclass
from enum import IntEnum

from fusedsl.backends.cpu.host import Host
from fusedsl.backends.cpu.runtime import ffi
from fusedsl.backends.cpu.runtime.crew import crew_ir
from fusedsl.backends.cpu.runtime.ffi import XLA, Layout
from fusedsl.backends.cpu.scratch import ALIGNMENT

HUGE_PAGES_FROM_BYTES = 4 << 20  # the least that always holds an aligned page of 2 MiB
_MADV_HUGEPAGE = 14
_SPINS_BETWEEN_YIELDS = 64  # a guess
_MOST_POINTERS_ON_STACK = 1024  # a guess: 8 KiB

# The dispatcher's own records, one 8-byte word a field.
_PLAN = (
    "program",
    "programs",
    "workers",
    "scratch_bytes",
    "scratch_home",
    "crew",
    "streams",
    "streamed",
)
_JOB = ("next", "finished", "seats", "references", "plan", "buffers", "scratch")
_OWN = Layout(
    {f"Plan.{field}": 8 * word for word, field in enumerate(_PLAN)}
    | {f"Job.{field}": 8 * word for word, field in enumerate(_JOB)}
)


class ScratchHome(IntEnum):
    STACK = 0
    HEAP = 1
    LAST_RESULT = 2


@dataclass(frozen=True)
class Plan:
    """How the dispatcher runs one kernel."""

    programs: int
    workers: int  # at most
    scratch_bytes: int  # for each worker; a multiple of ALIGNMENT
    scratch_home: ScratchHome
    crew: int  # the most threads for its phases
    streamed: tuple[int, ...]


def handler_ir(plan: Plan) -> str:
    """Write `@handler`, to be appended to a module that defines `@program`.

    `@handler.mark` shows where the module's constants are loaded.
    """
    sizes = plan.programs, plan.workers, plan.scratch_bytes, plan.scratch_home, plan.crew
    numbers = (*sizes, len(plan.streamed))
    program = "ptr @handler.lead" if plan.crew > 1 else "ptr @program"
    values = [program, *(f"i64 {n:d}" for n in numbers), "ptr @handler.streamed"]  # `_PLAN`
    types = ", ".join(value.split()[0] for value in values)
    streamed = ", ".join(f"i64 {result}" for result in plan.streamed)
    return f"""
@handler.mark = constant i8 0
@handler.streamed = private constant [{len(plan.streamed)} x i64] [{streamed}]
@handler.plan = private constant {{{types}}} {{{", ".join(values)}}}
declare ptr @fusedsl_dispatch(ptr, ptr)
define ptr @handler(ptr %frame) {{
  %error = tail call ptr @fusedsl_dispatch(ptr %frame, ptr @handler.plan)
  ret ptr %error
}}
{_LEAD if plan.crew > 1 else ""}"""


_LEAD = """
define internal void @handler.lead(ptr %buffers, ptr %scratch, i64 %id) {
  %crew.at = getelementptr ptr, ptr %buffers, i64 -1
  %crew = load ptr, ptr %crew.at
  call void @lead(ptr %buffers, ptr %scratch, ptr %crew)
  ret void
}
"""


def dispatcher_ir(cpu: Host) -> str:
    """Write the module that defines `@fusedsl_dispatch(frame, plan)`."""
    services = [_LIBC, ffi.entry_point(), ffi.fail(), ffi.pool_threads()]
    buffers = [_data_pointers(), _aligned(), _huge_pages()]
    running = [_execute(), _run(cpu.is_linux), _share(cpu.is_x86), _work(cpu.is_x86)]
    return "\n".join([*services, *buffers, *running, crew_ir(cpu)])


_LIBC = """
declare ptr @aligned_alloc(i64, i64)
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare i32 @sched_yield()
"""


def _execute() -> str:
    """Gather the buffers' addresses, on the stack if they are few, and run with them.

    The word before the first address is left for the crew.
    """
    return f"""
{ffi.c_string("@no_memory", "fusedsl: out of memory for a kernel's scratch space")}
define internal ptr @execute(ptr %frame, ptr %plan) {{
entry:
  {XLA.load("%operand_count", "i64", "%frame", "CallFrame.args.size")}
  {XLA.load("%result_count", "i64", "%frame", "CallFrame.rets.size")}
  {XLA.load("%args", "ptr", "%frame", "CallFrame.args.args")}
  {XLA.load("%rets", "ptr", "%frame", "CallFrame.rets.rets")}
  %arrays = add i64 %operand_count, %result_count
  %count = add i64 %arrays, 1
  %few = icmp ule i64 %count, {_MOST_POINTERS_ON_STACK}
  %stack_count = select i1 %few, i64 %count, i64 0
  %stack = alloca ptr, i64 %stack_count
  br i1 %few, label %gather, label %allocate
allocate:
  %heap_bytes = mul i64 %count, 8
  %heap = call ptr @malloc(i64 %heap_bytes)
  %allocated = icmp ne ptr %heap, null
  br i1 %allocated, label %gather, label %exhausted
gather:
  %words = phi ptr [%stack, %entry], [%heap, %allocate]
  %owned = phi ptr [null, %entry], [%heap, %allocate]
  %buffers = getelementptr ptr, ptr %words, i64 1
  %results = getelementptr ptr, ptr %buffers, i64 %operand_count
  call void @data_pointers(ptr %buffers, ptr %args, i64 %operand_count)
  call void @data_pointers(ptr %results, ptr %rets, i64 %result_count)
  %error = call ptr @run(ptr %frame, ptr %plan, ptr %buffers, ptr %results, i64 %result_count)
  call void @free(ptr %owned)
  ret ptr %error
exhausted:
  {ffi.return_error("@no_memory", "RESOURCE_EXHAUSTED")}
}}"""


def _run(is_linux: bool) -> str:
    """Find scratch memory and run the job."""
    job = {
        "next": "i64 0",
        "finished": "i64 0",
        "seats": "i64 0",
        "references": "i64 %team",
        "plan": "ptr %plan",
        "buffers": "ptr %buffers",
        "scratch": "ptr %scratch",
    }
    return f"""
{ffi.c_string("@misaligned", f"fusedsl: a streamed result is not aligned to {ALIGNMENT} bytes")}
define internal ptr @run(ptr %frame, ptr %plan, ptr %buffers, ptr %results, i64 %result_count) {{
  %job = alloca [{len(_JOB)} x i64]
  %aligned = call i1 @aligned(ptr %plan, ptr %results)
  br i1 %aligned, label %prepare, label %refuse
prepare:
  {"call void @huge_pages(ptr %frame, ptr %results)" if is_linux else ""}
  {_OWN.load("%workers", "i64", "%plan", "Plan.workers")}
  {_OWN.load("%home", "i64", "%plan", "Plan.scratch_home")}
  %threads = call i64 @pool_threads(ptr %frame)
  %team = call i64 @llvm.umin(i64 %workers, i64 %threads)
  switch i64 %home, label %run [
    i64 {ScratchHome.HEAP.value}, label %allocate
    i64 {ScratchHome.LAST_RESULT.value}, label %borrow]
allocate:
  {_OWN.load("%scratch_bytes", "i64", "%plan", "Plan.scratch_bytes")}
  %heap_bytes = mul i64 %team, %scratch_bytes
  %heap = call ptr @aligned_alloc(i64 {ALIGNMENT}, i64 %heap_bytes)
  %allocated = icmp ne ptr %heap, null
  br i1 %allocated, label %run, label %exhausted
borrow:
  %last.at = getelementptr [1 x ptr], ptr %results, i64 %result_count, i64 -1
  %last = load ptr, ptr %last.at
  br label %run
run:
  %scratch = phi ptr [null, %prepare], [%heap, %allocate], [%last, %borrow]
  %owned = phi ptr [null, %prepare], [%heap, %allocate], [null, %borrow]
  {_OWN.store("%job", "Job", **job)}
  {_OWN.load("%crew_size", "i64", "%plan", "Plan.crew")}
  %crew = call ptr @open_crew(ptr %frame, i64 %crew_size)
  %crew.at = getelementptr ptr, ptr %buffers, i64 -1
  store ptr %crew, ptr %crew.at
  call void @share(ptr %frame, ptr %job, i64 %team)
  call void @close_crew(ptr %crew)
  call void @free(ptr %owned)
  ret ptr null
refuse:
  {ffi.return_error("@misaligned", "FAILED_PRECONDITION")}
exhausted:
  {ffi.return_error("@no_memory", "RESOURCE_EXHAUSTED")}
}}"""


def _data_pointers() -> str:
    copy = f"""
  %from = getelementptr ptr, ptr %ffi_buffers, i64 %i
  %to = getelementptr ptr, ptr %pointers, i64 %i
  %buffer = load ptr, ptr %from
  {XLA.load("%data", "ptr", "%buffer", "Buffer.data")}
  store ptr %data, ptr %to"""
    return f"""
define internal void @data_pointers(ptr %pointers, ptr %ffi_buffers, i64 %count) {{
entry:
  {ffi.for_each("%count", copy)}
  ret void
}}"""


def _aligned() -> str:
    """Check that every streamed result is aligned: a non-temporal store faults otherwise."""
    gather_bits = """
  %index.at = getelementptr i64, ptr %streamed, i64 %i
  %index = load i64, ptr %index.at
  %address.at = getelementptr ptr, ptr %results, i64 %index
  %address = load i64, ptr %address.at
  %before = load i64, ptr %bits.at
  %after = or i64 %before, %address
  store i64 %after, ptr %bits.at"""
    return f"""
define internal i1 @aligned(ptr %plan, ptr %results) {{
entry:
  %bits.at = alloca i64
  store i64 0, ptr %bits.at
  {_OWN.load("%streams", "i64", "%plan", "Plan.streams")}
  {_OWN.load("%streamed", "ptr", "%plan", "Plan.streamed")}
  {ffi.for_each("%streams", gather_bits)}
  %bits = load i64, ptr %bits.at
  %excess = urem i64 %bits, {ALIGNMENT}
  %aligned = icmp eq i64 %excess, 0
  ret i1 %aligned
}}"""


def _huge_pages() -> str:
    """Spare fresh results most of their page faults. The call's one attribute lists their sizes.

    The first and last pages may hold other data too. The advice changes no contents, and to leave
    them out would cut each result's memory map in three.
    """
    advise_each = """
  %bytes.at = getelementptr i64, ptr %sizes, i64 %i
  %bytes = load i64, ptr %bytes.at
  %address.at = getelementptr ptr, ptr %results, i64 %i
  %address = load i64, ptr %address.at
  call void @advise(i64 %address, i64 %bytes)"""
    return f"""
define internal void @huge_pages(ptr %frame, ptr %results) {{
entry:
  {XLA.load("%attributes", "ptr", "%frame", "CallFrame.attrs.attrs")}
  %attribute = load ptr, ptr %attributes
  {XLA.load("%count", "i64", "%attribute", "Array.size")}
  {XLA.load("%sizes", "ptr", "%attribute", "Array.data")}
  {ffi.for_each("%count", advise_each)}
  ret void
}}
define internal void @advise(i64 %address, i64 %bytes) {{
  %large = icmp uge i64 %bytes, {HUGE_PAGES_FROM_BYTES}
  br i1 %large, label %advise, label %done
advise:
  %into_page = urem i64 %address, {mmap.PAGESIZE}
  %page.address = sub i64 %address, %into_page
  %page = inttoptr i64 %page.address to ptr
  %length = add i64 %bytes, %into_page
  call i32 @madvise(ptr %page, i64 %length, i32 {_MADV_HUGEPAGE})
  br label %done
done:
  ret void
}}"""


def _work(is_x86: bool) -> str:
    """Claim and run programs until none is left. A worker's seat picks its share of scratch."""
    return f"""
define internal void @work(ptr %job) noinline {{
entry:
  {_OWN.address("%next", "%job", "Job.next")}
  {_OWN.address("%finished", "%job", "Job.finished")}
  {_OWN.address("%seats", "%job", "Job.seats")}
  {_OWN.load("%buffers", "ptr", "%job", "Job.buffers")}
  {_OWN.load("%all_scratch", "ptr", "%job", "Job.scratch")}
  {_OWN.load("%plan", "ptr", "%job", "Job.plan")}
  {_OWN.load("%program", "ptr", "%plan", "Plan.program")}
  {_OWN.load("%programs", "i64", "%plan", "Plan.programs")}
  {_OWN.load("%scratch_bytes", "i64", "%plan", "Plan.scratch_bytes")}
  %on_stack = icmp eq ptr %all_scratch, null
  %stack_bytes = select i1 %on_stack, i64 %scratch_bytes, i64 0
  %stack = alloca i8, i64 %stack_bytes, align {ALIGNMENT}
  %seat = atomicrmw add ptr %seats, i64 1 monotonic
  %offset = mul i64 %seat, %scratch_bytes
  %share = getelementptr i8, ptr %all_scratch, i64 %offset
  %scratch = select i1 %on_stack, ptr %stack, ptr %share
  br label %claim
claim:
  %count = phi i64 [0, %entry], [%count.next, %run]
  %id = atomicrmw add ptr %next, i64 1 monotonic
  %claimed = icmp ult i64 %id, %programs
  br i1 %claimed, label %run, label %report
run:
  call void %program(ptr %buffers, ptr %scratch, i64 %id)
  %count.next = add i64 %count, 1
  br label %claim
report:
  {"call void @llvm.x86.sse.sfence()" if is_x86 else ""}  ; release omits non-temporal stores
  atomicrmw add ptr %finished, i64 %count release
  ret void
}}"""


def _share(is_x86: bool) -> str:
    """Run a job with `team` - 1 helpers. Alone, or with no memory for a copy, run it in place."""
    post = ffi.call_xla(
        "ThreadPool_Schedule", ctx="ptr %context", task="ptr @help", data="ptr %job"
    )
    return f"""
define internal void @share(ptr %frame, ptr %private_job, i64 %team) {{
  %helpers = sub i64 %team, 1
  %solo = icmp eq i64 %helpers, 0
  br i1 %solo, label %alone, label %allocate
allocate:
  %job = call ptr @malloc(i64 {8 * len(_JOB)})
  %allocated = icmp ne ptr %job, null
  br i1 %allocated, label %together, label %alone
alone:
  call void @work(ptr %private_job)
  ret void
together:
  call void @llvm.memcpy(ptr %job, ptr %private_job, i64 {8 * len(_JOB)}, i1 false)
  call void @recruit(ptr %frame, ptr %job, i64 %helpers)
  call void @work(ptr %job)
  call void @await(ptr %job)
  call void @release(ptr %job)
  ret void
}}
define internal void @recruit(ptr %frame, ptr %job, i64 %helpers) {{
entry:
  {XLA.load("%context", "ptr", "%frame", "CallFrame.ctx")}
  {ffi.for_each("%helpers", post)}  ; posting fails only without a pool, and then no helper is asked
  ret void
}}
define internal void @help(ptr %job) {{
  call void @work(ptr %job)
  call void @release(ptr %job)
  ret void
}}
define internal void @await(ptr %job) {{
entry:
  {_OWN.address("%finished.at", "%job", "Job.finished")}
  {_OWN.load("%plan", "ptr", "%job", "Job.plan")}
  {_OWN.load("%programs", "i64", "%plan", "Plan.programs")}
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [%spins.next, %spin], [0, %yield]
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %complete = icmp eq i64 %finished, %programs
  br i1 %complete, label %done, label %spin
spin:
  {"call void @llvm.x86.sse2.pause()" if is_x86 else ""}
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins.next, {_SPINS_BETWEEN_YIELDS}
  br i1 %patient, label %poll, label %yield
yield:  ; the awaited helper may need this very core
  call i32 @sched_yield()
  br label %poll
done:
  ret void
}}
{_OWN.define_release("release", "Job")}"""
