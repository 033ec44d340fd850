"""The web page and the API reference, in Chromium."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.fixtures.browser import MARKUP, PHONES, fits_the_width, loaded_widths
from tests.fixtures.servers import picture, png
from tests.gateway.http.support import KEY, LONG_TEXT, cosines, saved

pytestmark = pytest.mark.browser


def choose(page, *photos):
    """Each is a name and its content."""
    files = [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in photos]
    page.locator("#files").set_input_files(files)


def drop(page, *paths):
    """As from a file manager, which a script's own event cannot imitate for a folder."""
    data = {"items": [], "files": [*map(str, paths)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 200, "data": data})


def ask(page, phrase):
    page.get_by_label("Phrase").fill(phrase)
    page.keyboard.press("Enter")


def shown(page, count):
    """Each ranked name with its cosine."""
    page.locator("#results .score").nth(count - 1).wait_for()
    names = page.locator("#results .caption:has(.score) .name").all_text_contents()
    return list(zip(names, map(float, page.locator("#results .score").all_text_contents()), strict=True))


def check(page, names, expected):
    assert shown(page, len(names)) == [
        (names[index], pytest.approx(expected[index], abs=1e-3)) for index in np.argsort(-expected)
    ]


def run(code, language="curl", folder=None):
    runner = sys.executable if language == "Python" else "sh"
    environment = os.environ | {"TWINLENS_API_KEY": KEY}
    return json.loads(subprocess.check_output([runner, "-c", code], cwd=folder, env=environment))


def check_the_code(page, folder, expected, tolerance=1e-3):
    for language in ("curl", "Python"):
        page.get_by_label(language, exact=True).check()
        code = page.locator("#code").text_content()
        assert KEY not in code
        got = [result["cosine"] for result in run(code, language, folder)["results"]]
        assert got == pytest.approx([cosine for _, cosine in expected], abs=tolerance)


def test_photos_are_uploaded_once_for_any_number_of_phrases(page, expect, server, tiny_siglip2):
    uploads = []
    page.on("request", lambda request: request.url.endswith("/page/photo") and uploads.append(request))
    page.goto(server.http)
    names = ["one.png", f"{MARKUP}.png", "три.png"]
    choose(page, ("notes.txt", b"no image"), *((name, png(seed)) for seed, name in enumerate(names)))
    for phrase in ("a red car", "cat.jpg"):
        ask(page, phrase)
        expect(page.locator("#code")).to_contain_text(phrase)
        check(page, names, cosines(tiny_siglip2, phrase, [*map(picture, range(3))]))
    expect(page.locator(".card:has(.failed) .name")).to_have_text("notes.txt")
    expect(page.get_by_role("status")).to_contain_text("3 photos · 1 left out")
    assert len(uploads) == 4


def test_a_label_fits_only_if_it_beats_words_that_suit_any_photo(page, expect, server, tiny_siglip2):
    labels = ["a cat", "a dog", "the red car", MARKUP, LONG_TEXT.strip()]
    neutral, *expected = cosines(tiny_siglip2, picture(1), ["a photo", *labels])
    poor = [label for label, cosine in zip(labels, expected, strict=True) if cosine < neutral]
    assert 0 < len(poor) < len(labels)

    page.goto(server.http)
    page.get_by_label("Label a photo").check()
    page.get_by_label("Labels").fill("\n\n".join(labels))
    choose(page, ("photo.png", png(1)))
    check(page, labels, np.array(expected))
    assert set(page.locator(".caption:has(.meter:not(.fits)) .name").all_text_contents()) == set(poor)
    expect(page.get_by_text("No label fits")).to_be_hidden()
    expect(page.get_by_text("only its start was read")).to_have_count(1)
    long_label = page.locator("#label-list").get_by_text(LONG_TEXT.strip())
    assert long_label.evaluate("each => each.scrollWidth <= each.clientWidth && each.clientHeight > 100")

    page.get_by_label("Labels").fill(poor[0])
    page.get_by_role("button", name="Rank").click()
    expect(page.get_by_text("No label fits")).to_be_visible()
    assert "%" not in page.locator("#results").inner_text()


def test_a_dropped_folder_of_over_128_mib_with_heic_and_tiff(page, expect, server, tmp_path):
    (trip := tmp_path / "trip" / "day 1").mkdir(parents=True)
    # A browser lists a folder a hundred files at a time.
    for number in range(101):
        (trip / f"{number}.png").write_bytes(png(number).ljust(1_400_000, b"\0"))
    (trip.parent / "a.heic").write_bytes(saved(picture(1, (600, 300)), "HEIF"))
    (trip.parent / "b.tiff").write_bytes(saved(picture(2, (200, 300)), "TIFF"))
    for other in ("notes.txt", "._a.heic"):
        (trip.parent / other).write_text("no image")
    page.goto(server.http)
    drop(page, trip.parent)
    expect(page.locator("#gallery img")).to_have_count(103)
    expect(page.get_by_role("status")).to_have_text("103 photos")
    assert loaded_widths(page.locator("#gallery img"))[:3] == [480, 200, 64]
    ask(page, "a cat")
    check_the_code(page, tmp_path, shown(page, 103)[:6], tolerance=2e-3)
    page.reload()
    expect(page.get_by_role("status")).to_have_text("103 photos")


def test_uploads_show_progress_and_a_renamed_file_or_cancelling_loses_no_others(
    page, expect, server, tmp_path
):
    files = [tmp_path / f"{number}.png" for number in range(12)]
    for number, file in enumerate(files):
        file.write_bytes(png(number))
    page.add_init_script(
        """const send = fetch;
        window.held = [];
        window.fetch = async (...call) => {
            if (call[0] === "page/photo") await new Promise((release) => held.push(release));
            return send(...call);
        };"""
    )
    page.goto(server.http)
    page.locator("#files").set_input_files(files)
    expect(page.locator("#uploaded")).to_have_text("0 of 12")
    expect(page.locator("#devices")).to_contain_text(server.model)
    files[1].rename(tmp_path / "other.png")
    assert page.evaluate("held.splice(0).map((release) => release()).length") == 4
    expect(page.locator("#uploaded")).to_have_text("4 of 12")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_have_text("3 photos · 1 left out")
    expect(page.locator(".card:has(.failed)")).to_contain_text("1.pngThe file can no longer be read")
    expect(page.get_by_role("alert")).to_be_empty()


def test_photos_are_kept_until_they_are_removed(page, expect, server, tmp_path):
    page.goto(server.http)
    choose(page, ("same.png", png(1)), ("same.png", png(2)))
    paste = """bytes => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png"));
        document.body.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
    }"""
    page.get_by_label("Label a photo").check()
    page.evaluate(paste, list(png(3)))
    page.get_by_role("button", name="Try an example").click()
    expect(page.locator("#subject")).to_have_text("coffee.jpg")
    check_the_code(page, tmp_path, shown(page, 5))
    page.get_by_label("Search photos").check()
    page.get_by_role("button", name="Try an example").click()
    expect(page.locator("#gallery img")).to_have_count(9)
    for name in ("cat", "coins", "camera"):
        page.get_by_role("button", name=f"Remove {name}.jpg").click()
    before = shown(page, 6)
    # None of these is in the folder. Those that share a name, or were pasted, are in the code as JPEGs.
    check_the_code(page, tmp_path, before, tolerance=0.03)

    page.get_by_role("link", name="HTTP API").click()
    expect(page).to_have_url(f"{server.http}/docs")
    page.go_back()
    assert shown(page, 6) == before
    page.goto(f"{server.http}/docs")
    page.get_by_role("link", name="Try it").click()
    ask(page, "space travel")
    assert shown(page, 6) == before
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#gallery .card")).to_have_count(0)


def test_the_page_waits_for_a_server_that_is_away_and_shows_its_new_device(page, expect, server):
    page.set_viewport_size(PHONES["upright"])
    page.goto(server.http)
    expect(page.locator("#served")).to_contain_text(f"{server.model} · {server.devices[0]}")
    page.route("**/*", lambda route: route.fulfill(status=500, body="Internal Server Error"))
    choose(page, ("photo.png", png(1)))
    ask(page, "a cat")
    expect(page.locator("#devices")).to_have_text("not connected")
    expect(page.get_by_role("alert")).to_have_text("The server does not answer. Is it still running?")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)

    models = json.loads(server.get("/v1/models")[1])
    models["data"][0]["devices"] = ["another device"]
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.unroute("**/*")
    assert len(shown(page, 1)) == 1
    expect(page.locator("#devices")).to_contain_text("another device")
    expect(page.get_by_role("alert")).to_be_empty()


def test_the_page_works_by_keyboard_alone(page, expect, server):
    photo = {"name": "photo.png", "mimeType": "image/png", "buffer": png(1)}
    page.on("filechooser", lambda chooser: chooser.set_files(photo))
    page.goto(server.http)
    # The two links, the task, and then the file chooser.
    for key in ("Tab", "Tab", "Tab", "ArrowRight", "Tab", "Space"):
        page.keyboard.press(key)
    expect(page.locator("#gallery img")).to_have_count(1)
    for _ in range(3):
        page.keyboard.press("Tab")
    page.keyboard.type("a cat\na dog")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert dict(shown(page, 2)).keys() == {"a cat", "a dog"}
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#empty")).to_be_visible()


def test_with_a_key_the_page_and_the_code_that_it_shows_agree(page, expect, strict_server, tmp_path):
    page.set_viewport_size(PHONES["upright"])
    page.goto(strict_server.http)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("That is not this server's key.")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Phrase")).to_be_focused()

    photos = {"it's; a, $(photo).png": png(1), 'say "é" \\.png': png(2), "-": png(3)}
    for name, data in photos.items():
        (tmp_path / name).write_bytes(data)
    choose(page, *photos.items(), ("large.png", png(4).ljust(400_000)))
    ask(page, '@it\'s "$(touch x)" `a` \\ cat; 猫')
    expect(page.locator(".failed")).to_contain_text("max_request_bytes")
    check_the_code(page, tmp_path, shown(page, 3))
    assert {path.name for path in tmp_path.iterdir()} == photos.keys()


@pytest.mark.parametrize("phone", PHONES)
def test_both_pages_fit_a_phone_and_load_nothing_from_elsewhere(page, expect, server, phone):
    urls = []
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.set_viewport_size(PHONES[phone])
    page.goto(server.http)
    for mode in ("Label a photo", "Search photos"):
        page.get_by_label(mode).check()
        expect(page.get_by_role("button", name="Rank")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Try an example").click()
    assert len(shown(page, 6)) == 6
    assert fits_the_width(page)

    page.get_by_role("link", name="HTTP API").click()
    expect(page.locator("summary code")).to_contain_text(["/v1/embeddings", "/rank", "/v2/rerank", "/post"])
    expect(page.get_by_text("data[].truncated").first).to_be_visible()
    assert fits_the_width(page)
    assert all(url.startswith(server.http) for url in urls)


def test_the_references_examples_with_an_image_run(page, expect, server):
    page.goto(f"{server.http}/docs")
    examples = page.locator("#reference pre", has_text="cat.jpg")
    expect(examples).to_have_count(5)
    for code in examples.all_text_contents():
        reply = run(code)
        assert reply.get("results") or reply["data"][0]["embedding"]


def test_a_page_from_another_origin_is_refused(page, server):
    elsewhere = server.http.replace("127.0.0.1", "localhost") + "/elsewhere"
    form = f'<form method="post" action="{server.http}/rank" enctype="multipart/form-data">'
    form += '<input name="query" value="a"><input name="candidates" value="b"><button>Send</button></form>'
    page.route(elsewhere, lambda route: route.fulfill(content_type="text/html", body=form))
    page.goto(elsewhere)
    with page.expect_response(f"{server.http}/rank") as response:
        page.get_by_role("button").click()
    assert response.value.status == 403
