"""The report as a page, in a real browser: Chromium, if it is on the PATH."""

import shutil

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from playwright.sync_api import sync_playwright

from examples import finetune_gpt2 as gpt2
from fusedsl import explain, fuse
from tests.helpers.checking import shaped

HOSTILE = '</code></title><script>window.ran = true</script><img src="x">'


@fuse
def layer_norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)  # </code><script>window.ran = true</script>
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale


@pytest.fixture(scope="module")
def report():
    step = jax.value_and_grad(lambda *args: layer_norm(*args).sum(), (0, 1))
    return explain(step, shaped((4096, 1024)), shaped((1024,)))


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("there is no Chromium")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def opened(browser, tmp_path):
    """Shows a report. No script may fail, and no other file may be asked for."""
    page, faults = browser.new_page(viewport={"width": 1300, "height": 800}), []
    path = tmp_path / "report.html"
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda x: x.url == path.as_uri() or faults.append(x.url))

    def open_(report):
        report.save(path)
        page.goto(path.as_uri())
        return page

    yield open_
    page.close()
    assert not faults


def colours(locator):
    return locator.evaluate_all("all => all.map(x => x.style.getPropertyValue('--hue'))")


def check_layout(page, report):
    graphs, source = (page.locator(part).bounding_box() for part in ("#graphs", "#source"))
    assert graphs["y"] == source["y"] and graphs["x"] + graphs["width"] <= source["x"]
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
    hues = set(colours(page.locator("li[style]")))
    assert len(hues) == len({kernel.name for kernel in report.kernels})
    assert set(colours(page.locator("#source i[style]"))) == hues
    last, arcs = (page.locator(x).last.bounding_box() for x in ("li", "svg"))
    assert last["y"] + last["height"] == arcs["y"] + arcs["height"]


def test_a_layer_norm(opened, report):
    check_layout(page := opened(report), report)
    page.locator("li", has_text="rsqrt").first.hover()
    assert "jax.lax.rsqrt" in page.locator(".line.lit").inner_text()
    assert page.locator("path.lit").count() == 2
    page.locator(".line", has_text="centred = x").hover()
    assert "sum" in page.locator("li.lit").first.inner_text()
    page.locator("summary").first.click()
    assert "rsqrt(" in page.locator("details[open] pre").first.inner_text()
    assert page.locator("h2").all_inner_texts() == ["Kernels", "Cuts", "Gradients"]


@pytest.mark.long("compiles a whole model")
def test_the_whole_distilgpt2_step(opened):
    config = gpt2.Config()
    params = {name: shaped(shape) for name, shape in gpt2.shapes(config).items()}
    state, tokens = jax.eval_shape(gpt2.OPTIMIZER.init, params), shaped((4, 257), "int32")
    step = gpt2.training_step(fuse(gpt2.loss), config)
    report = explain(step, params, state, tokens, jax.random.key(0))
    check_layout(page := opened(report), report)
    assert page.locator("li[style]").count() == len(report.kernels) > 50
    page.locator("li", has_text="rescaled_dot").first.click()
    assert "softmax" in "".join(page.locator(".line.lit").all_inner_texts())
    page.locator(".line", has_text="softmax_cross_entropy").click()
    assert page.locator("#graphs").evaluate("pane => pane.scrollTop") > 0


def test_the_users_text_stays_text(opened, report):
    assert "<script>window.ran" in opened(report).locator("#source").inner_text()
    primitive, scope = Primitive(HOSTILE), {"jnp": jnp}
    primitive.def_abstract_eval(lambda x: x)
    exec(compile("f = lambda x, p: jnp.tanh(p.bind(x))", HOSTILE, "exec"), scope)
    page = opened(explain(fuse(scope["f"]), shaped((300, 300)), primitive))
    assert page.locator("#source h3").inner_text() == HOSTILE
    assert HOSTILE in page.locator("li.xla").first.inner_text()
    assert page.evaluate("window.ran") is None and page.locator("img").count() == 0


def test_in_a_notebook(browser, report):
    page = browser.new_page()
    page.set_content(f"<style>li {{ display: none }}</style>{report._repr_html_()}")
    frame = page.frame_locator("iframe")
    frame.locator("li", has_text="rsqrt").first.hover()
    assert "jax.lax.rsqrt" in frame.locator(".line.lit").inner_text()


def test_a_report_with_no_fusion(opened):
    assert "calls no fused function" in opened(explain(jnp.sin, 1.0)).locator("h1").inner_text()
