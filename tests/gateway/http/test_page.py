"""The web page and the API reference, in Chromium."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.fixtures.servers import picture, png
from tests.gateway.http.support import KEY, LONG_TEXT, cosines, softmax

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def playwright():
    from playwright import sync_api

    return sync_api


@pytest.fixture(scope="module")
def browser(playwright):
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def expect(playwright):
    playwright.expect.set_options(timeout=30_000)
    return playwright.expect


@pytest.fixture
def page(browser):
    """Fails the test on a script error or a breach of the content security policy."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
    assert not faults


def choose(page, photos):
    files = [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in photos.items()]
    page.locator("#files").set_input_files(files)


def shown(page):
    """Each ranked name with its score."""
    page.locator("#call").wait_for()
    names = page.locator("#results .caption:has(.score) .name").all_text_contents()
    scores = page.locator("#results .score").all_text_contents()
    return {name: float(score.strip("<%")) / 100 for name, score in zip(names, scores, strict=True)}


def check(page, names, expected):
    got = shown(page)
    assert list(got) == [names[index] for index in np.argsort(-expected)]
    assert got == pytest.approx(dict(zip(names, expected, strict=True)), abs=2e-3)


def test_photos_are_ranked_by_a_phrase_and_a_bad_one_is_set_apart(page, expect, server, tiny_siglip2):
    page.goto(server.http)
    names = ["one.png", f"{MARKUP}.png", "три.png"]
    choose(page, {"notes.txt": b"no image", **{name: png(seed) for seed, name in enumerate(names)}})
    page.get_by_label("Phrase").fill("a red car")
    page.keyboard.press("Enter")
    check(page, names, softmax(cosines(tiny_siglip2, "a red car", [*map(picture, range(3))])))
    expect(page.locator(".card:has(.failed) .name")).to_have_text("notes.txt")
    expect(page.get_by_role("status")).to_contain_text(" ms · 1 left out")
    expect(page.locator("#served")).to_have_text(f"{server.model} · {server.devices[0]}")


def test_a_dropped_photo_is_labelled(page, expect, server, tiny_siglip2):
    page.goto(server.http)
    page.get_by_label("Label a photo").check()
    labels = ["a cat", MARKUP, LONG_TEXT.strip()]
    page.get_by_label("Labels").fill("\n\n".join(labels))
    drop = """bytes => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.png"));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.evaluate(drop, list(png(1)))
    check(page, labels, softmax(cosines(tiny_siglip2, picture(1), labels)))
    expect(page.get_by_text("only its start was read")).to_have_count(1)


def test_the_page_works_by_keyboard_alone(page, server):
    page.goto(server.http)
    # The link to the API, the task, and then the file chooser.
    for key in ("Tab", "Tab", "ArrowRight", "Tab"):
        page.keyboard.press(key)
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files({"name": "photo.png", "mimeType": "image/png", "buffer": png(1)})
    page.get_by_role("button", name="Clear").wait_for()
    for _ in range(3):
        page.keyboard.press("Tab")
    page.keyboard.type("a cat\na dog")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert shown(page).keys() == {"a cat", "a dog"}


def test_with_a_key_the_page_and_the_code_that_it_shows_agree(page, expect, strict_server, tmp_path):
    page.goto(strict_server.http)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("missing or wrong")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Phrase")).to_be_focused()

    photos = {"it's; a, $(photo).png": png(1), 'say "é" \\.png': png(2), "-": png(3)}
    for name, data in photos.items():
        (tmp_path / name).write_bytes(data)
    choose(page, photos)
    page.get_by_label("Phrase").fill('@it\'s "$(touch x)" `a` \\ cat; 猫')
    page.get_by_role("button", name="Rank").click()
    scores = shown(page)
    environment = os.environ | {"TWINLENS_API_KEY": KEY}
    for language, runner in {"curl": "sh", "Python": sys.executable}.items():
        page.get_by_label(language, exact=True).check()
        code = page.locator("#code").text_content()
        assert KEY not in code
        output = subprocess.check_output([runner, "-c", code], cwd=tmp_path, env=environment)
        got = {list(photos)[result["index"]]: result["score"] for result in json.loads(output)["results"]}
        assert got == pytest.approx(scores, abs=1e-3)
    assert {path.name for path in tmp_path.iterdir()} == photos.keys()


def test_both_pages_fit_a_phone_and_load_nothing_from_elsewhere(page, expect, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.http)
    page.get_by_role("button", name="Try an example").click()
    assert len(shown(page)) == 6
    assert page.evaluate("document.documentElement.scrollWidth") == 340

    page.get_by_role("link", name="HTTP API").click()
    expect(page.locator("summary code")).to_contain_text(["/v1/embeddings", "/rank", "/v2/rerank", "/post"])
    expect(page.get_by_text("data[].truncated")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert all(url.startswith(server.http) for url in urls)


def test_a_page_from_another_origin_is_refused(page, server):
    elsewhere = server.http.replace("127.0.0.1", "localhost") + "/elsewhere"
    form = f'<form method="post" action="{server.http}/rank" enctype="multipart/form-data">'
    form += '<input name="query" value="a"><input name="candidates" value="b"><button>Send</button></form>'
    page.route(elsewhere, lambda route: route.fulfill(content_type="text/html", body=form))
    page.goto(elsewhere)
    with page.expect_response(f"{server.http}/rank") as response:
        page.get_by_role("button").click()
    assert response.value.status == 403
