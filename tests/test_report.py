import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import cbct_splat as cs
from cbct_splat.io.report import write_report

NAME = '</script><img src=x onerror="document.title=1"> & <b>b</b>'
WARNING = f"Warning: REPORT_DATA {NAME}"
GREYS = """selector => {
    const canvas = document.querySelectorAll(selector)[1];
    const image = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return Array.from(image.data.filter((_, k) => k % 4 == 0));
}"""


@pytest.fixture(scope="module")
def page(tmp_path_factory, lung, lung_result):
    if not (browser := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs Chromium or Chrome on the PATH")
    path, notes = tmp_path_factory.mktemp("report") / "report.html", {"name": NAME, NAME: NAME}
    result = replace(lung_result, info=lung_result.info | {"scan": notes, "warnings": [WARNING]})
    write_report(result, result, replace(lung.scan, notes=notes), cs.fdk(lung.scan), path)
    with sync_playwright() as playwright:
        page, page.trouble = playwright.chromium.launch(executable_path=browser).new_page(), []
        page.on("pageerror", lambda error: page.trouble.append(error))
        page.on("request", lambda request: request.url != path.as_uri() and page.trouble.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        yield page


def test_it_has_every_part_and_fetches_nothing(page):
    assert page.trouble == []
    assert page.locator("#planes canvas").count() == 9
    assert [title.split(":")[0] for title in page.locator("#plots h2").all_text_contents()] == [
        "Spectrum as stated",
        "Convergence",
        "Misfit",
        "Misfit of view 0",
    ]
    assert {"settings", "estimates", "preparation"} <= set(page.locator("#tables h2").all_text_contents())


def test_warnings_stand_above_the_pictures(page):
    assert page.locator("#warnings p").all_text_contents() == [WARNING]
    assert page.locator("#warnings").bounding_box()["y"] < page.locator("#window").bounding_box()["y"]


def test_names_stay_text(page):
    assert page.locator("h1").text_content() == NAME
    assert page.locator("td").all_text_contents().count(NAME) == 3
    assert page.locator("img, b").count() == 0


@pytest.mark.parametrize(("axis", "name"), list(enumerate("zyx")))
def test_the_sliders_show_the_right_slice_in_the_right_window(page, lung_result, axis, name):
    page.fill(f"#slice-{name}", "13")
    page.fill("#level", "0.3")
    page.fill("#width", "-0.2")
    level, width = (float(text.split()[0]) for text in page.locator("#window output").all_text_contents())
    wanted = np.clip((lung_result.hounsfield().take(13, axis)[::-1] - level) / width + 0.5, 0, 1) * 255
    np.testing.assert_allclose(page.evaluate(GREYS, f"#plane-{name} canvas"), wanted.ravel(), atol=1.5)
