import asyncio
import base64
import io
import itertools
import pickle
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from docarray import Document, DocumentArray

from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import picture, png, write_flow
from twinlens import AsyncClient, Client, ItemErrors, ServiceError, TruncationWarning, Url
from twinlens.runtime.ports import reserve


@pytest.fixture
def photo(tmp_path):
    path = tmp_path / "photo.png"
    path.write_bytes(png(1))
    return path


def test_every_form_of_an_image_gives_its_vector(client, photo, tiny_siglip2):
    uri = "data:image/png;base64," + base64.b64encode(png(1)).decode()
    pixels = np.asarray(picture(1))
    forms = [
        photo,
        png(1),
        picture(1),
        pixels,
        pixels / 255,
        uri,
        Document(uri=str(photo)),
        Document(tensor=pixels),
    ]
    expected = reference_image_vectors(tiny_siglip2, [picture(1)])[0]
    np.testing.assert_allclose(client.encode(forms), [expected] * len(forms), atol=1e-4)
    for form in forms:
        np.testing.assert_allclose(client.encode(form), expected, atol=1e-4)


def test_collections(client, tiny_siglip2):
    expected = reference_text_vectors(tiny_siglip2, ["cat", "dog"])
    for texts in (("cat", "dog"), iter(["cat", "dog"]), np.array(["cat", "dog"])):
        np.testing.assert_allclose(client.encode(texts), expected, atol=1e-4)
    np.testing.assert_allclose(client.encode(DocumentArray([Document(text="cat")])), expected[:1], atol=1e-4)
    assert client.encode(np.stack([picture(1), picture(2)])).shape == (2, 64)
    assert client.encode([]).shape == (0, 64)


def test_a_bad_item_costs_one_item(client, tmp_path):
    bad = {
        1: (png(1)[:300], "PNG"),
        2: ("", "empty"),
        40: (tmp_path / "missing.jpg", "No such file"),
        41: (np.zeros((4, 4, 7), np.uint8), "7"),
        42: (np.array([[object()]]), "real numbers"),
        43: (None, "neither"),
        44: ("\ud800", "Unicode"),
        79: (Url("http://127.0.0.1:9/cat.jpg"), "allow_hosts"),
    }
    items = [bad[n][0] if n in bad else png(n) for n in range(80)]
    with pytest.raises(ItemErrors) as caught:
        client.encode(items)

    error = pickle.loads(pickle.dumps(caught.value))
    assert list(error.errors) == list(bad)
    for index, (_, cause) in bad.items():
        assert cause in str(error.errors[index])
    good = [n for n in range(80) if n not in bad]
    assert list(error.vectors) == good
    np.testing.assert_allclose(list(error.vectors.values()), client.encode(map(png, good)), atol=1e-5)


def test_a_cut_text_is_reported_each_time(client):
    long = "word " * 90
    with pytest.warns(TruncationWarning, match="item 1"):
        client.encode(["short", long])
    assert [each.truncated for each in client.stream(["short", long])] == [False, True]


def test_stream_reads_only_a_little_ahead_of_an_endless_iterator(client):
    counter = itertools.count()
    results = client.stream(f"text {number}" for number in counter)
    assert [each.index for each in itertools.islice(results, 1000)] == list(range(1000))
    results.close()
    assert next(counter) < 2000


def test_a_deep_server_is_sent_more_at_once_unless_the_user_gave_a_number(serving, tmp_path):
    def read_ahead(**options):
        counter = itertools.count()
        with Client(server.grpc, batch_size=1, **options) as client:
            client.encode(png(0))
            # Slow, so that the client has sent all that it means to before the first reply.
            (tmp_path / "all").write_text("1")
            with closing(client.stream(png(number) for number in counter)) as results:
                next(results)
        (tmp_path / "all").unlink()
        return next(counter)

    flow = write_flow(tmp_path, encode={"uses": "tests.flow.executors.CuedEncode"})
    with serving(flow, "--threads=4", CUES=str(tmp_path)) as server:
        assert read_ahead(in_flight=4) == 4
        assert 8 < read_ahead() < 500


def test_progress_bar(client, capsys):
    client.encode(["a", "b", "c"], show_progress=True)
    assert "3/3" in capsys.readouterr().err


def test_rank_is_the_same_however_it_is_cut_into_requests(server, client):
    candidates = [png(number) for number in range(20)]
    whole = client.rank("a cat", candidates)
    with Client(server.grpc, batch_size=3) as small:
        cut = small.rank("a cat", candidates, top_k=5)
    assert sum(match.score for match in whole) == pytest.approx(1)
    assert [match.index for match in cut] == [match.index for match in whole[:5]]
    assert [match.score for match in cut] == pytest.approx([match.score for match in whole[:5]], abs=1e-5)
    assert all(match.candidate is candidates[match.index] for match in whole)
    assert client.rank("a cat", []) == []


def test_rank_with_bad_items(client):
    with pytest.raises(ItemErrors) as caught:
        client.rank("a cat", [png(1), b"junk", png(2)])
    assert list(caught.value.errors) == [1]
    assert sorted(match.index for match in caught.value.matches) == [0, 2]
    with pytest.raises(ServiceError, match=r"^the query: "):
        client.rank(b"junk", ["a cat"])


@pytest.mark.parametrize("collection", [list, iter])
def test_candidates_that_mix_images_and_texts_are_refused_across_requests(server, collection):
    # At this size each candidate is a request of its own.
    with (
        Client(server.grpc, batch_size=1) as small,
        pytest.raises(ServiceError, match="mix images and texts"),
    ):
        small.rank("a dog in the snow", collection([png(1), png(2), "quarterly tax form"]))


def test_mixed_candidates_are_refused_early(client):
    first = io.BytesIO(png(1))
    with pytest.raises(ServiceError, match="mix images and texts"):
        client.rank("a cat", [first, "a dog"])
    assert first.tell() == 0

    counter = itertools.count()
    with pytest.raises(ServiceError, match="mix images and texts"):
        client.rank("a cat", ("a dog" if n == 100 else png(1) for n in itertools.islice(counter, 300)))
    assert next(counter) == 101


def test_a_bad_candidate_makes_no_mixture(client):
    with pytest.raises(ItemErrors) as caught:
        client.rank("a cat", [png(1), "", "missing.jpg", None])
    assert (list(caught.value.errors), len(caught.value.matches)) == ([1, 2, 3], 1)


def test_only_an_image_and_a_text_have_a_sigmoid(client):
    assert client.rank(png(1), [png(2)])[0].sigmoid is None
    assert client.rank("a cat", ["a dog"])[0].sigmoid is None
    sigmoid = client.rank("a cat", [png(2)])[0].sigmoid
    assert 0 < sigmoid == pytest.approx(client.rank(png(2), ["a cat"])[0].sigmoid)


def test_a_model_is_picked_by_name(server, client):
    with Client(server.grpc, model=client.info().model) as named:
        np.testing.assert_array_equal(named.encode("a cat"), client.encode("a cat"))
    with Client(server.grpc, model="another") as other:
        for use in (other.info, lambda: other.rank("a", ["b"]), lambda: other.call("/encode", "a")):
            with pytest.raises(ServiceError, match="another") as caught:
                use()
            assert caught.value.code == "not_found"


def test_a_session_imports_no_library_that_the_caller_has_not():
    code = "import sys, twinlens.client.session; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"grpc", "jina", "docarray", "PIL", "rich", "torch", "pyarrow"}.isdisjoint(imported)


def test_async_client(server, client, photo):
    async def texts():
        for number in range(300):
            yield f"text {number}"

    async def use():
        async with AsyncClient(server.grpc) as connected:
            jobs = connected.encode(texts()), connected.encode(photo), connected.rank(photo, ["a", "b"])
            return *await asyncio.gather(*jobs), await connected.info()

    vectors, vector, matches, info = asyncio.run(use())
    np.testing.assert_allclose(vectors, client.encode(f"text {number}" for number in range(300)), atol=1e-5)
    np.testing.assert_allclose(vector, client.encode(photo), atol=1e-5)
    assert [match.index for match in matches] == [match.index for match in client.rank(photo, ["a", "b"])]
    assert info.fingerprint == server.fingerprint


def test_no_server():
    with reserve("127.0.0.1", 0) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with (
            Client(address, retry_for=0) as client,
            pytest.raises(ServiceError, match=f"cannot reach.*{address}"),
        ):
            client.encode("cat")


def test_slow_files_are_read_on_threads_and_keep_their_order(client, tmp_path, monkeypatch):
    monkeypatch.setattr("twinlens.client.batches._SLOW_READ_SECONDS", 0)
    items = [tmp_path / f"{number}.png" if number % 9 else f"text {number}" for number in range(40)]
    for number in range(2, 40):
        (tmp_path / f"{number}.png").write_bytes(png(number))
    results = list(client.stream(items))
    assert [each.index for each in results if each.error] == [1]
    expected = client.encode([png(number) if number % 9 else items[number] for number in range(2, 40)])
    np.testing.assert_allclose([each.vector for each in results[2:]], expected, atol=1e-5)
