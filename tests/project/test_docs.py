"""The manual: every example runs, prints what its page shows, and every link leads somewhere."""

import inspect
import re
import runpy
from pathlib import Path

import jax.numpy as jnp
import pytest

import fusedsl
from fusedsl import explain, fuse, ops
from fusedsl.support.options import Options
from scripts import operations
from tests.helpers.libraries import why_no_nnx
from tests.helpers.processes import finish, start

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
IN_OWN_PROCESS = {"extending": 1, "devices": 4}  # with so many devices


def text_of(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def blocks(page, *languages):
    return re.findall(rf"```(?:{'|'.join(languages)})\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.stem)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys, cpu):
    examples = blocks(page, "python")
    reason = why_no_nnx() if any("nnx" in x for x in examples) else None
    runnable = [x for x in examples if not (reason and "nnx" in x)]
    (script := tmp_path / f"{page.stem}.py").write_text("".join(runnable))
    if page.stem in IN_OWN_PROCESS:
        [printed] = finish(start(script, devices=IN_OWN_PROCESS[page.stem]))
    else:
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(script))
        printed = capsys.readouterr().out
    for shown in blocks(page, "text", "json"):
        for stretch in re.split(r"(?m)^ *\.\.\.\n", shown):
            assert stretch.rstrip() in printed
    if reason:
        pytest.skip(f"the examples without NNX ran: {reason}")


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_the_readme_lists_every_page():
    assert all(f"({x.relative_to(ROOT)})" in PAGES[0].read_text("utf-8") for x in PAGES[1:])


def test_the_list_of_operations_is_that_of_the_tables():
    assert text_of("operations.md") == operations.page()


def test_the_language_page_names_every_operation():
    named = re.findall(r"`(\w+)`", text_of("language.md"))
    assert {*ops.__all__, *ops.random.__all__} <= set(named)


def test_the_reference_names_all_that_is_public():
    report = explain(fuse(abs, strict=True), jnp.ones(3))
    public = {
        *fusedsl.__all__,
        *inspect.signature(fuse).parameters,
        *vars(Options()),
        *dir(report),
        *dir(report.kernels[0]),
    }
    source = "".join(x.read_text("utf-8") for x in (ROOT / "fusedsl").rglob("*.py"))
    public |= set(re.findall(r"FUSEDSL_\w+", source))
    named = set(re.findall(r"\w+", text_of("reference.md")))
    assert {name for name in public if not name.startswith("_")} <= named
