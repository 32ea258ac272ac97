"""The pages of the manual: their examples run, and say what is so."""

import re
import runpy
from pathlib import Path

import pytest

from fusedsl import ops

DOCS = Path(__file__).parent.parent / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def run_examples(tmp_path):
    def run(page):
        (script := tmp_path / "examples.py").write_text("".join(blocks(page, "python")))
        return runpy.run_path(str(script))

    return run


def test_the_language_page(run_examples):
    assert blocks("language.md", "text") == [f"{run_examples('language.md')['fusion']}\n"]
    named = re.findall(r"`(\w+)`", (DOCS / "language.md").read_text("utf-8"))
    assert {*ops.__all__, *ops.random.__all__} <= set(named)


def test_the_page_on_passes(run_examples):
    assert "rsqrt" in str(run_examples("rewriting.md")["fusion"])


def test_the_page_on_products(run_examples):
    assert run_examples("contractions.md")["report"].kernels[0].scheduler == "chained_contraction"


def test_the_page_on_saved_fusions(run_examples):
    assert blocks("formats.md", "json") == [run_examples("formats.md")["fusion"].to_json()]
