"""The disk cache: what it spares a second process, and what may happen to its files."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest

from fusedsl import fuse
from fusedsl.backends.cpu.host import host
from fusedsl.backends.cpu.runtime import objects
from fusedsl.support import cache
from tests.helpers.processes import files_in, finish, start

SOURCE = "define i32 @answer() {\nret i32 42\n}"
OTHER = SOURCE.replace("42", "43")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDSL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The sources that have gone through LLVM."""
    sources, real = [], objects._optimized
    monkeypatch.setattr(objects, "_optimized", lambda *a: sources.append(a[1]) or real(*a))
    return sources


def code_of(source=SOURCE, **facts):
    return objects.object_code("answer", source, replace(host(), **facts))


@pytest.mark.long("starts several processes")
def test_a_second_process_needs_no_llvm(folder):
    first = finish(start(__file__, "compile", PYTHONHASHSEED="1"))
    entries = files_in(folder)
    assert finish(start(__file__, "load", PYTHONHASHSEED="2")) == first
    assert files_in(folder) == entries != []


def test_code_is_keyed_by_source_processor_and_versions(compiled, monkeypatch):
    assert code_of() == code_of() == code_of(cores=99) != code_of(OTHER)
    assert len(compiled) == 2
    code_of(features=host().features - {"popcnt", "crc"})
    code_of(cpu_name="x86-64" if host().is_x86 else "cortex-a53")
    monkeypatch.setattr(objects, "release", {"llvmlite": "99"}.get)
    code_of()
    monkeypatch.setattr(cache, "release", lambda _: "99")
    code_of()
    assert len(compiled) == 6


DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "one byte": lambda path: path.write_bytes(path.read_bytes().replace(b"answer", b"answex")),
    "anyone may write it": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_compiled_again_and_mended(damage, folder, compiled):
    code = code_of()
    DAMAGES[damage](*files_in(folder))
    assert code_of() == code_of() == code
    assert len(compiled) == 2


def test_an_entry_under_another_name_is_not_loaded(folder):
    code = code_of()
    (own,) = files_in(folder)
    code_of(OTHER)
    (other,) = set(files_in(folder)) - {own}
    other.replace(own)
    assert code_of() == code


def test_another_users_entry_is_not_loaded(folder, compiled, monkeypatch):
    code_of()
    (entry,) = files_in(folder)
    if os.geteuid() == 0:
        os.chown(entry, 1234, -1)
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    code_of()
    assert len(compiled) == 2


def test_a_folder_that_cannot_be_written(folder, compiled):
    folder.write_text("a file is in the way")
    assert code_of() == code_of()
    assert len(compiled) == 2


def test_a_failed_write_leaves_nothing_behind(folder):
    key = cache.key_of("blocked")
    objects.STORE.path(key).mkdir(parents=True)
    objects.STORE.write(key, b"content")
    assert objects.STORE.read(key) is None
    assert files_in(folder) == []


@pytest.mark.parametrize("value", ["off", "OFF", "0", ""])
def test_turning_it_off(value, tmp_path, monkeypatch, compiled):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUSEDSL_CACHE", value)
    assert code_of() == code_of()
    assert len(compiled) == 2 and files_in(tmp_path) == []


def test_it_lies_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("FUSEDSL_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.root() in (tmp_path / ".cache/fusedsl", tmp_path / "Library/Caches/fusedsl")


def test_the_least_recently_used_go_and_other_files_stay(folder):
    store = cache.Store("small", most_bytes=16 * 3 * 5100)  # three to a folder
    keys = [f"{number:064x}" for number in range(4)]
    for age, key in enumerate(keys[:3]):
        store.write(key, bytes(5000))
        os.utime(store.path(key), (age, age))
    notes = store.path(keys[0]).with_name("notes.txt")
    notes.write_bytes(bytes(50_000))
    store.read(keys[0])
    store.write(keys[3], bytes(5000))
    assert files_in(folder) == [*(store.path(keys[n]) for n in (0, 2, 3)), notes]


def test_readers_see_only_whole_entries_while_others_write_and_trim():
    store = cache.Store("busy", most_bytes=16 * 3 * 66_000)

    def work(writer):
        seen = set()
        for turn in range(100):
            store.write(f"{turn % 5:064x}", bytes([writer]) * (1 << 16))
            seen.add(store.read(f"{turn % 3:064x}"))
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = set().union(*pool.map(work, range(4))) - {None}
    assert seen and seen <= {bytes([writer]) * (1 << 16) for writer in range(4)}


if __name__ == "__main__":
    if sys.argv[1] == "load":
        del objects._optimized
    x = np.linspace(-3, 3, 7 * 131, dtype=np.float32).reshape(7, 131)
    result = fuse(jax.nn.softmax, strict=True)(x)
    np.testing.assert_allclose(result, jax.nn.softmax(x), rtol=1e-5)
    print(np.asarray(result).tobytes().hex())
