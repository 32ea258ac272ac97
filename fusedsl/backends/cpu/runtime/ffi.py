"""XLA's foreign function interface as LLVM IR: its records, its handshake and its services."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jax

Version = tuple[int, int]

# The versions of the interface whose headers have the layout below, oldest first.
CHECKED_VERSIONS: list[Version] = [(0, 3), (0, 4), (0, 5), (0, 6)]

# From xla/ffi/api/c_api.h on 64-bit machines, without the prefix XLA_FFI_. A test checks them.
OFFSETS = {
    "Api.XLA_FFI_Error_Create": 48,
    "Api.XLA_FFI_Error_Destroy": 64,
    "Api.XLA_FFI_ThreadPool_Schedule": 136,
    "Api.XLA_FFI_ThreadPool_NumThreads": 144,
    "Array.size": 8,
    "Array.data": 16,
    "Buffer.data": 24,
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.args.size": 56,
    "CallFrame.args.args": 72,
    "CallFrame.rets.size": 96,
    "CallFrame.rets.rets": 112,
    "CallFrame.attrs.attrs": 160,
    "Error_Create_Args.message": 16,
    "Error_Create_Args.errc": 24,
    "Error_Destroy_Args.error": 16,
    "Metadata.api_version.struct_size": 8,
    "Metadata.api_version.extension_start": 16,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "Metadata.traits": 32,
    "Metadata_Extension.extension_base.type": 8,
    "Metadata_Extension.metadata": 24,
    "ThreadPool_NumThreads_Args.ctx": 16,
    "ThreadPool_NumThreads_Args.num_threads": 24,
    "ThreadPool_Schedule_Args.ctx": 16,
    "ThreadPool_Schedule_Args.task": 24,
    "ThreadPool_Schedule_Args.data": 32,
}
CONSTANTS = {
    "Api_Version_STRUCT_SIZE": 24,
    "Error_Code_FAILED_PRECONDITION": 9,
    "Error_Code_RESOURCE_EXHAUSTED": 8,
    "Error_Create_Args_STRUCT_SIZE": 28,
    "Error_Destroy_Args_STRUCT_SIZE": 24,
    "Extension_Metadata": 1,
    "ThreadPool_NumThreads_Args_STRUCT_SIZE": 32,
    "ThreadPool_Schedule_Args_STRUCT_SIZE": 40,
}


@functools.cache
def header_version() -> Version | None:
    """Read the version of the installed jaxlib's header, if it has one that can be read."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="latin-1")
    except OSError:
        return None
    numbers = dict(re.findall(r"^#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header, re.MULTILINE))
    return (int(numbers["MAJOR"]), int(numbers["MINOR"])) if len(numbers) == 2 else None


def declared_version() -> Version:
    """Choose the version that handlers declare: never one whose layout has not been checked.

    XLA serves an older version for at least a year, and refuses a handler that it cannot serve.
    """
    installed = header_version()
    usable = (version for version in CHECKED_VERSIONS if installed and version <= installed)
    return max(usable, default=CHECKED_VERSIONS[0])


@dataclass(frozen=True)
class Layout:
    """Writes the IR that reaches the fields of records, by names such as "Buffer.data"."""

    offsets: Mapping[str, int]

    def address(self, name: str, base: str, field: str) -> str:
        return f"{name} = getelementptr i8, ptr {base}, i64 {self.offsets[field]}"

    def load(self, name: str, kind: str, base: str, field: str) -> str:
        return f"{self.address(f'{name}.at', base, field)}\n{name} = load {kind}, ptr {name}.at"

    def store(self, base: str, record: str, **values: str) -> str:
        return "\n".join(
            f"{self.address(f'{base}.{field}', base, f'{record}.{field}')}\n"
            f"store {value}, ptr {base}.{field}"
            for field, value in values.items()
        )

    def define_release(self, function: str, record: str) -> str:
        """Define a function that drops a reference to a record, and frees it with the last."""
        return f"""
define internal void @{function}(ptr %record) {{
  {self.address("%references", "%record", f"{record}.references")}
  %before = atomicrmw sub ptr %references, i64 1 acq_rel
  %was_last = icmp eq i64 %before, 1
  br i1 %was_last, label %free, label %done
free:
  call void @free(ptr %record)
  br label %done
done:
  ret void
}}"""


XLA = Layout(OFFSETS)


def call_xla(function: str, returns: str = "ptr", **arguments: str) -> str:
    """Call XLA through `%frame`. The result, if any, is named after the function."""
    record, size = f"%{function}.args", CONSTANTS[f"{function}_Args_STRUCT_SIZE"]
    return f"""
  {record} = alloca [{size} x i8], align 8
  store <2 x i64> <i64 {size}, i64 0>, ptr {record}, align 8  ; its size, and no extension
  {XLA.store(record, f"{function}_Args", **arguments)}
  {XLA.load(f"%{function}.api", "ptr", "%frame", "CallFrame.api")}
  {XLA.load(f"%{function}.code", "ptr", f"%{function}.api", f"Api.XLA_FFI_{function}")}
  {"" if returns == "void" else f"%{function} ="} call {returns} %{function}.code(ptr {record})"""


def entry_point() -> str:
    """Write the function that XLA calls: once to ask for its version, and then to `@execute`."""
    major, minor = declared_version()
    metadata = {
        "api_version.struct_size": f"i64 {CONSTANTS['Api_Version_STRUCT_SIZE']}",
        "api_version.extension_start": "ptr null",
        "api_version.major_version": f"i32 {major}",
        "api_version.minor_version": f"i32 {minor}",
        "traits": "i32 0",
    }
    return f"""
define ptr @fusedsl_dispatch(ptr %frame, ptr %plan) {{
  {XLA.load("%extension", "ptr", "%frame", "CallFrame.extension_start")}
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %inspect, label %execute
inspect:
  {XLA.load("%type", "i32", "%extension", "Metadata_Extension.extension_base.type")}
  %asks_version = icmp eq i32 %type, {CONSTANTS["Extension_Metadata"]}
  br i1 %asks_version, label %answer, label %execute
answer:
  {XLA.load("%metadata", "ptr", "%extension", "Metadata_Extension.metadata")}
  {XLA.store("%metadata", "Metadata", **metadata)}
  ret ptr null
execute:
  %error = call ptr @execute(ptr %frame, ptr %plan)
  ret ptr %error
}}"""


def for_each(count: str, body: str) -> str:
    """Write the start of a function that runs `body`, one block, for `%i` below `count`."""
    return f"""
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %body]
  %more = icmp ult i64 %i, {count}
  br i1 %more, label %body, label %done
body:
  {body}
  %i.next = add i64 %i, 1
  br label %test
done:"""


def c_string(name: str, text: str) -> str:
    return f'{name} = private constant [{len(text) + 1} x i8] c"{text}\\00"'


def return_error(message: str, code: str) -> str:
    number = CONSTANTS[f"Error_Code_{code}"]
    return f"%{code} = call ptr @fail(ptr %frame, ptr {message}, i32 {number})\nret ptr %{code}"


def fail() -> str:
    return f"""
define internal ptr @fail(ptr %frame, ptr %message, i32 %code) cold {{
  {call_xla("Error_Create", message="ptr %message", errc="i32 %code")}
  ret ptr %Error_Create
}}"""


def pool_threads() -> str:
    """Write the function that gives the size of XLA's pool, or 1 where it has none."""
    return f"""
define internal i64 @pool_threads(ptr %frame) {{
  %answer = alloca i64
  {XLA.load("%context", "ptr", "%frame", "CallFrame.ctx")}
  {call_xla("ThreadPool_NumThreads", ctx="ptr %context", num_threads="ptr %answer")}
  %has_pool = icmp eq ptr %ThreadPool_NumThreads, null
  br i1 %has_pool, label %pool, label %none
pool:
  %threads = load i64, ptr %answer
  %at_least_one = call i64 @llvm.smax(i64 %threads, i64 1)
  ret i64 %at_least_one
none:
  {call_xla("Error_Destroy", "void", error="ptr %ThreadPool_NumThreads")}
  ret i64 1
}}"""
