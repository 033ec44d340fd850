"""`twinlens browse`, as a process and in Chromium."""

import io
import os
import signal
import stat
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from PIL import Image

from tests.fixtures.browser import MARKUP, PHONES, fits_the_width, loaded_widths
from tests.fixtures.checkpoints import reference_image_vectors
from tests.fixtures.servers import environment, eventually, picture, png
from tests.gateway.http.support import reference, refusal, saved
from twinlens import Client
from twinlens.collection.library import Library
from twinlens.gateway.browse import Browsing, serving

# More than two pages.
COUNT = 130
NEWEST = [f"{MARKUP}.png", "trip/phone.heic", "trip/scan.tiff", "small copy.jpg"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("browse") / "Pictures").mkdir()
    (folder / "trip").mkdir()
    scan = picture(202, (600, 400)).quantize(8).convert("RGB")
    contents = [
        png(200),
        saved(picture(201, (600, 300)), "HEIF"),
        saved(scan, "TIFF"),
        saved(scan.reduce(2), "JPEG"),
    ]
    files = dict(zip(NEWEST, contents, strict=True)) | {f"{seed}.png": png(seed) for seed in range(COUNT - 4)}
    for age, (name, content) in enumerate(files.items()):
        (folder / name).write_bytes(content)
        os.utime(folder / name, (0, 1e9 - age))
    (folder / "broken.jpg").write_text("no image")
    return folder


@contextmanager
def browsing(folder, server, index):
    """The page's address, and the function that indexes the folder."""
    with (
        closing(Library(folder, index, lambda _: Client(server.grpc))) as library,
        closing(Browsing(library, folder)) as pages,
        serving(pages, 0) as address,
    ):

        def update(tell=lambda *_: None):
            library.update(lambda *told: (setattr(pages, "progress", told), tell(*told)))
            pages.progress = None

        yield address, update


@pytest.fixture(scope="module")
def address(folder, server, tmp_path_factory):
    with browsing(folder, server, tmp_path_factory.mktemp("index")) as (address, update):
        update()
        yield address


def names(page):
    return page.locator(".tile img").evaluate_all("images => images.map(each => each.alt)")


def test_the_command_opens_a_page_that_only_its_user_can_read(server, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for seed, name in enumerate(["replaced.png", os.fsdecode(b"caf\xe9.png")]):
        (photos / name).write_bytes(png(seed))
    (photos / "broken.jpg").write_text("no image")
    (outside := tmp_path / "outside.png").write_bytes(png(9))
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\n')
    browser.chmod(0o700)
    variables = environment(BROWSER=str(browser), TWINLENS_SERVER=server.grpc)
    command = [sys.executable, "-m", "twinlens", "browse", "photos", "--cache-dir=index"]
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            origin, secret = address.rstrip("/").rsplit("/", 1)
            get = partial(httpx.get, timeout=60)
            eventually(lambda: not get(f"{address}state").json()["progress"])
            assert get(f"{address}state").json() == {
                "folder": "photos",
                "progress": None,
                "photos": 2,
                "unreadable": 1,
            }

            # The browser's arguments, which every user can see, name only a private file.
            given = eventually(
                lambda: (tmp_path / "arguments").exists() and (tmp_path / "arguments").read_text()
            )
            link = Path(urlsplit(given.strip()).path)
            assert secret not in given and address in link.read_text()
            assert stat.S_IMODE(link.parent.stat().st_mode) == 0o700

            ids = {each["name"]: each["id"] for each in get(f"{address}pictures").json()["items"]}
            assert ids.keys() == {"replaced.png", "caf\ufffd.png"}
            thumbnail = f"pictures/{ids['replaced.png']}/small"
            reply = get(address + thumbnail)
            assert Image.open(io.BytesIO(reply.content)).size == (64, 32)
            assert reply.headers["cross-origin-resource-policy"] == "same-origin"
            assert (
                get(address + thumbnail, headers={"If-None-Match": reply.headers["etag"]}).status_code == 304
            )
            for path in ("state", "pictures", "duplicates", thumbnail):
                assert "open the address" in refusal(get(f"{origin}/wrong/{path}"), 403)
                refusal(get(address + path, headers={"Sec-Fetch-Site": "same-site"}), 403)
                refusal(get(address + path, headers={"Host": "other.test"}), 403)
            refusal(get(origin), 403)
            refusal(get(f"{address}pictures/replaced.png/small"), 404)
            refusal(get(f"{address}pictures", params={"like": str(outside)}), 404)
            (photos / "replaced.png").unlink()
            (photos / "replaced.png").symlink_to(outside)
            assert "changed or gone" in refusal(get(address + thumbnail), 404)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 130 and not link.exists()


@pytest.mark.browser
def test_the_grid_loads_as_it_is_scrolled_and_shows_heic_and_tiff(page, expect, address):
    page.goto(address)
    expect(page.get_by_role("status")).to_have_text(f"{COUNT} photos · newest first")
    expect(page.locator(".tile")).to_have_count(60)
    assert names(page)[:4] == NEWEST
    assert loaded_widths(page.locator("li:nth-child(-n+3) img")) == [64, 480, 480]
    for loaded in (120, COUNT):
        page.locator(".tile").last.scroll_into_view_if_needed()
        expect(page.locator(".tile")).to_have_count(loaded)
    assert len(set(names(page))) == COUNT


@pytest.mark.browser
def test_search_the_large_view_and_more_like_this_by_keyboard_and_back(page, expect, address, tiny_siglip2):
    page.goto(address)
    page.keyboard.type("a red car\n")
    expect(page).to_have_url(f"{address}?q=a+red+car")
    expect(page.locator(".tile")).to_have_count(60)
    found = names(page)
    seeds = [int(name[:-4]) for name in found if name[:-4].isdigit()]
    expected = (
        reference_image_vectors(tiny_siglip2, [*map(picture, range(COUNT - 4))])
        @ reference(tiny_siglip2, ["a red car"])[0]
    )
    assert expected[seeds] == pytest.approx(np.sort(expected)[::-1][: len(seeds)], abs=2e-3)

    # The button, the two lists, and then the first photo.
    for key in ("Tab", "Tab", "Tab", "Tab", "ArrowRight", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#viewed")).to_have_text(found[2])
    page.keyboard.press("Escape")
    expect(page.get_by_role("link", name=found[2], exact=True)).to_be_focused()
    expect(page).to_have_url(f"{address}?q=a+red+car")
    for key in ("Enter", "Shift+Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading")).to_have_text(f"Like {found[2]}")
    assert names(page)[0] == found[2] and names(page) != found

    page.go_back()
    page.reload()
    expect(page.locator("#viewed")).to_have_text(found[2])
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.get_by_role("textbox")).to_have_value("a red car")
    expect(page.locator(".tile")).to_have_count(60)
    assert names(page) == found


@pytest.mark.browser
@pytest.mark.parametrize("phone", PHONES)
def test_duplicates_and_the_large_view_on_a_phone(page, expect, address, phone):
    page.set_viewport_size(PHONES[phone])
    page.goto(address)
    page.get_by_role("link", name=NEWEST[0]).click()
    expect(page.locator("#viewed")).to_have_text(NEWEST[0])
    for control in page.locator("dialog a, dialog button").all():
        expect(control).to_be_in_viewport(ratio=1)
    expect(page.locator("dialog img[src$=large]")).to_be_visible()
    page.get_by_role("button", name="Close").click()
    expect(page).to_have_url(address)
    assert fits_the_width(page)
    page.get_by_role("link", name="Duplicates").click()
    expect(page.locator(".group .name")).to_have_text(["trip/scan.tiff", "small copy.jpg"])
    assert fits_the_width(page)


@pytest.mark.browser
def test_the_page_works_while_indexing_and_says_when_the_command_has_ended(
    page, expect, folder, server, tmp_path
):
    resume = threading.Event()
    with browsing(folder, server, tmp_path) as (address, update):
        indexing = threading.Thread(
            target=update, args=[lambda *told: told[:2] == ("indexing", 5) and resume.wait()]
        )
        page.goto(f"{address}?q=a+cat")
        expect(page.get_by_text("Photos appear here")).to_be_visible()
        indexing.start()
        try:
            expect(page.locator("#indexed")).to_have_text(f"indexing 5 of {COUNT + 1}")
            expect(page.locator(".tile").first).to_be_visible()
            assert len(names(page)) <= 5
        finally:
            resume.set()
            indexing.join()
        expect(page.locator(".tile")).to_have_count(60)
        expect(page.get_by_role("progressbar")).to_be_hidden()
    expect(page.get_by_role("alert")).to_contain_text("Is it still running?")
