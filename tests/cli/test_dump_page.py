"""The page of a dump, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>\"'<script>alert(2)<"
FACTORY = """
import torch, specfx
from torch.distributed._functional_collectives import all_reduce

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.parts = torch.nn.RMSNorm(8), torch.nn.ModuleDict()
        self.parts["<b>x"] = torch.nn.Linear(8, 8, bias=False)

    def forward(self, x):
        partial = self.parts["<b>x"](self.norm(x))
        return x + all_reduce(partial, "sum", torch.distributed.group.WORLD)

def make():
    return torch.nn.Sequential(*(Layer() for _ in range(4))), (torch.ones(5, 8),)
"""


@pytest.fixture
def page():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser.new_page(viewport={"width": 1600, "height": 900})
        browser.close()


def test_it_draws_a_layer_folds_the_rest_and_keeps_names_as_text(run, page, tmp_path, monkeypatch):
    (folder := tmp_path / MARKUP).mkdir()
    (folder / "marked_up.py").write_text(FACTORY)
    monkeypatch.chdir(folder)
    declared = 'replicated=["input", "*norm*"]'
    assert (
        run("dump", "marked_up:make", "--tp", 2, "--option", declared, "--out", tmp_path / "out")[0]
        == 0
    )
    events, address = [], (tmp_path / "out" / "index.html").as_uri()
    page.on("request", lambda request: events.append(request.url))
    page.on("dialog", events.append)
    page.on("console", events.append)
    page.goto(address)
    assert (events, page.locator("img, script, b").count()) == ([address], 0)
    assert MARKUP in page.locator(".line.collective").first.get_attribute("title")
    assert page.get_by_text("parts.<b>x.weight").count() > 0

    def boxes(figure):
        return (
            page.locator("figure")
            .nth(figure)
            .locator("g:not(.outside)")
            .evaluate_all(
                """all => all.map(g => [g.querySelector("text").textContent,
                getComputedStyle(g.querySelector("rect")).fill,
                g.classList.contains("collective")])"""
            )
        )

    legend = page.locator(".legend span").evaluate_all(
        """all => Object.fromEntries(
            all.map(s => [getComputedStyle(s).backgroundColor, s.className]))"""
    )
    before, after = ({op: (legend[fill], sends) for op, fill, sends in boxes(n)} for n in (0, 1))
    assert (before["add_rms_norm"], after["add_rms_norm"]) == (
        ("replicated", False),
        ("tokens", False),
    )
    assert [[op for op, (_, sends) in own.items() if sends] for own in (before, after)] == [
        ["_c10d_functional::all…"],
        ["gather_linear", "reduce_scatter", "gather_tokens"],
    ]

    first, second = (page.locator(".stage").nth(n).bounding_box() for n in (0, 1))
    assert (first["y"], first["x"] + first["width"] <= second["x"]) == (second["y"], True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 1600
    folded = page.locator("details").first
    assert not folded.locator(".line").first.is_visible()
    folded.locator("summary").click()
    assert folded.locator(".line").first.is_visible()
