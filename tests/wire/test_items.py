import base64
import io

import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fixtures.servers import picture, png
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import read_item

pillow_heif.register_heif_opener()


def in_base64(file_format):
    picture(1).save(file := io.BytesIO(), file_format)
    return base64.b64encode(file.getvalue()).decode()


JPEG = in_base64("JPEG")
NAMES = [
    "/data/missing.jpg",
    "/data/images/000123",
    "s3://b/x.jpg",
    "gs://bucket/my photo of a cat.jpg",
    "https://h/x.jpg?w=640",
    "https://h/photos/200",
    "HTTP://H/X.JPG#top",
    "blob:https://h/0f3a",
    "file:///tmp/a",
    "//cdn.example/x",
    "example.com/x.png?w=1&h=2",
    "img/7.jpg",
    "cat.JPG",
    "IMG_1.CR2",
    "clip.mp4",
    "猫.png",
    "./cat",
    "../cat",
    "~/Pictures/cat",
    r"C:\Users\me\My Pictures\the old cat.jpg",
    r"\\server\share\cat",
    "my cat.jpg",
    "My Pictures/cat.jpg",
    "trips/the last day in Rome.jpg",
    "My old photos/2019/the cat.jpg",
    "IMG 1234 (1).jpg",
    "Screenshot 2024-01-01 at 10.41.07.png",
    "Screen Shot 2020-01-01 at 1.41.07\u202fPM.png",
    "the old cat copy.jpg",
    "  img/7.jpg\r\n",
    '"img/7.jpg"',
    "![a cat](https://h/cat)",
    '<img src="cat.jpg">',
    f"file: a.jpg\n\ndata:image/jpeg;base64,{JPEG}",
    f"file: a.jpg  data:image/jpeg;base64,{JPEG}",
    f"file: a.jpg\n\n{JPEG}",
    "key: value\n" * 1000 + f"data:image/jpeg;base64,{JPEG}",
    f" data:image/jpeg;base64,{JPEG}",
    str(JPEG.encode()),
    JPEG.replace("/", "_").replace("+", "-"),
    *map(in_base64, ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "HEIF"]),
]
WORDS = [
    "a photo of a cat.",
    "node.js",
    "AC/DC",
    "black/white cat",
    "24/7",
    "9/11/2001",
    "and/or",
    "amazon.com",
    "C: the language",
    "/s",
    ".jpg",
    "convert to .png",
    "jpg",
    "whose cat.jpg?",
    "data: a table of figures",
    "please open cat.jpg",
    "no such file.png",
    "cat.jpg is my favourite",
    "a screenshot of https://example.com",
    "see https://example.com/cat.jpg",
    "it is saved in /data/cat.jpg",
    "https://example.com is down",
    "/usr/bin is a folder",
    "a URI that starts with data:image/png;base64, and goes on",
    "ACGT" * 100,
    "",
    " ",
]


def short(text):
    return ascii(text[:30])


@pytest.mark.parametrize("name", NAMES, ids=short)
def test_the_name_of_a_picture_is_refused_unless_said_to_be_words(name):
    with pytest.raises(ServiceError, match=r'\{"image": \.\.\.\}.*\{"text": \.\.\.\}') as refusal:
        read_item(name)
    assert refusal.value.code == Code.INVALID
    assert len(refusal.value.message) < 200
    assert read_item({"text": name}).text == read_item(name, "text").text == name


@pytest.mark.parametrize("words", WORDS, ids=short)
def test_a_phrase_is_words(words):
    doc = read_item(words)
    assert (doc.WhichOneof("content"), doc.text) == ("text", words)


@pytest.mark.parametrize(
    "unit", ["a", "a ", ".", "/", "![", ";base64,", ".jpg? x", "a.jpg#", "<img ", "\n", "Qk0"]
)
def test_a_huge_repetitive_string_gets_an_answer(unit):
    """A pattern that took quadratic time would never finish."""
    assert read_item("so " + unit * (5_000_000 // len(unit)) + " it goes").text


def test_the_forms_of_an_image():
    plain = base64.b64encode(png(1)).decode()
    for label in ("image/png", "application/octet-stream", ""):
        assert read_item(f"data:{label};base64,{plain}").blob == png(1)
    assert read_item({"image": plain}).blob == read_item(plain, "image").blob == png(1)
    assert read_item({"image": "https://h/x.jpg", "text": None}).uri == "https://h/x.jpg"


@pytest.mark.parametrize("item", [None, {}, {"text": 1}, {"image": b"x"}, {"text": "a", "image": "b"}, ["a"]])
def test_other_shapes_are_refused(item):
    with pytest.raises(ServiceError, match="an item is a string"):
        read_item(item)


@pytest.mark.parametrize("item", [7, [7, 8]])
def test_token_ids_are_refused(item):
    with pytest.raises(ServiceError, match="check_embedding_ctx_length"):
        read_item(item)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*"a1/\\.?#:'\" \n\x1c\ud800", ".jpg", "s3://", "data:", ";base64,"])).map(
        "".join
    )
)
def test_any_string_is_an_item_or_gets_our_error(text):
    try:
        doc = read_item(text)
    except ServiceError as error:
        assert "seems to name an image" in error.message.encode().decode()
    else:
        assert doc.WhichOneof("content") or doc.uri
