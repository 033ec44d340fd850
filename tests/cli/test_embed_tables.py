"""`twinlens embed` on data sets, and its Parquet output as other tools read it."""

import base64
import io
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from tests.cli.test_embed_again import HALTING
from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.commands import save_photos
from tests.fixtures.servers import CHECKOUT, environment, picture, png
from twinlens import Text

IDS = ["007", "1e3", "NA"]
CAPTIONS = ["a cat, asleep", 'café "crème"; hot', "cat.jpg"]
FILES = [f"img/{seed:04}.png" for seed in range(3)]
CLEAN = 'id,file,caption\n007,{},"a cat, asleep"\n1e3,{},"café ""crème""; hot"\nNA,{},cat.jpg\n'.format(
    *FILES
)
SAVED = (
    f"Photos, by Ann;;\r\n;;\r\nID;File;Caption\r\n007;{FILES[0]};a cat, asleep\r\n;;\r\n\r\n"
    f'1e3;{FILES[1]};"café ""crème""; hot"\r\nNA;{FILES[2]};cat.jpg\r\n;;\r\n'
)


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path)


def tar(path, files):
    with tarfile.open(path, "w") as archive:
        for name, data in files.items():
            (header := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(header, io.BytesIO(data))


def json_lines(path, images):
    rows = [
        {"ID": name, "Image": image, "Text": text}
        for name, image, text in zip(IDS, images, CAPTIONS, strict=True)
    ]
    Path(path).write_text("\n\n".join(map(json.dumps, rows)))


def column(name, path="out.parquet"):
    return pq.read_table(path)[name].to_pylist()


PNGS = [png(seed) for seed in range(3)]
TABLES = {
    "bytes.parquet": lambda path: parquet(path, key=IDS, jpg=PNGS, caption=CAPTIONS, md5=[b"1", b"2", b"3"]),
    "hub.parquet": lambda path: parquet(
        path,
        id=IDS,
        image=[*({"bytes": data, "path": "x.png"} for data in PNGS[:2]), {"bytes": None, "path": FILES[2]}],
        text=CAPTIONS,
    ),
    "paths.parquet": lambda path: parquet(
        path, id=IDS, file_name=FILES, caption=CAPTIONS, taken=pa.array([2**62] * 3, pa.timestamp("us"))
    ),
    "shard.tar": lambda path: tar(
        path,
        {
            f"./{name}": data
            for key, ending, image, text in zip(IDS, ["png", "PNG", "jpg"], PNGS, CAPTIONS, strict=True)
            for name, data in {
                f"{key}.{ending}": image,
                f"._{key}.png": b"macOS",
                f"{key}.json": b"{}",
                f"{key}.txt": f"{text}\n".encode(),
            }.items()
        },
    ),
    "paths.jsonl": lambda path: json_lines(path, [name.replace("/", "\\") for name in FILES]),
    "base64.jsonl": lambda path: json_lines(path, [base64.b64encode(data).decode() for data in PNGS]),
    "clean.csv": lambda path: path.write_text(CLEAN),
    "marked.csv": lambda path: path.write_bytes(SAVED.encode("utf-8-sig")),
    "windows.CSV": lambda path: path.write_bytes(SAVED.encode("cp1252")),
    "unicode.tsv": lambda path: path.write_bytes(
        SAVED.replace(";", "\t").replace("\t hot", "; hot").encode("utf-16")
    ),
}


@pytest.fixture(scope="module")
def reference(tiny_siglip2):
    pictures = [picture(seed) for seed in range(3)]
    return reference_image_vectors(tiny_siglip2, pictures), reference_text_vectors(tiny_siglip2, CAPTIONS)


@pytest.mark.parametrize("name", TABLES)
def test_every_format_gives_the_vectors_of_transformers(command, reference, name):
    save_photos("data/img", range(3))
    TABLES[name](Path("data", name))
    assert command("embed", f"data/{name}", "-o", "out.parquet").status == 0
    images, texts = reference
    assert (column("id"), column("error")) == (IDS, [None] * 3)
    assert_allclose(column("image_vector"), images, atol=1e-4)
    assert_allclose(column("text_vector"), texts, atol=1e-4)
    assert_allclose(column("cosine"), (images * texts).sum(axis=1), atol=1e-4)


def test_pandas_duckdb_and_lancedb_read_the_output(command, client):
    import duckdb

    parquet(
        "in.parquet",
        id=list("abcde"),
        image=[png(0), b"junk", None, png(1), png(2)],
        text=[*"xyz", None, "w"],
    )
    outcome = command("embed", "in.parquet", "-o", "out.parquet")
    assert outcome.status == 3
    assert "cannot read in.parquet, row 2 (b): not an image" in outcome.err
    assert "holds 5 rows: 3 new, 2 failed" in outcome.err
    info, table = client.info(), pq.read_table("out.parquet")
    about = {b"model": info.model, b"fingerprint": info.fingerprint, b"format_version": "1"}
    assert {key: table.schema.metadata[key].decode() for key in about} == about
    assert table["image_vector"].type == pa.list_(pa.float32(), info.dimensions)

    frame = pd.read_parquet("out.parquet").set_index("id")
    assert frame["error"].dropna().str[:20].to_dict() == {
        "b": "not an image: send o",
        "c": "the row has no image",
    }
    assert frame["cosine"].dropna().index.tolist() == ["a", "e"]
    assert_allclose(frame["text_vector"]["b"], client.encode("y"), atol=1e-5)
    both = ", ".join(f"{kind}_vector::FLOAT[{info.dimensions}]" for kind in ("image", "text"))
    query = f"SELECT cosine, array_cosine_similarity({both}) FROM 'out.parquet' WHERE cosine NOTNULL"
    assert_allclose(*zip(*duckdb.sql(query).fetchall(), strict=True), atol=1e-5)

    Path("out.parquet").rename("vectors.parquet")
    (code,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/datasets.md").read_text(), re.DOTALL)
    exec(code, manual := {})
    assert manual["best"] == [(frame["cosine"].idxmax(),), (frame["cosine"].idxmin(),), ("d",)]
    found = manual["photos"].search(client.encode(png(1)), vector_column_name="image_vector").to_list()
    assert (found[0]["id"], len(found)) == ("d", 3)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (
            "id,front,back\n1,a.png,b.png",
            [],
            "name one with --image-column. Its columns are 'id', 'front', 'back'",
        ),
        ("text,caption\na,b", [], "name one with --text-column"),
        ("text,text\na,b", [], "name one with --text-column"),
        ("a cat\na dog", [], "no obvious images or texts"),
        ("id,text\n1,a", ["--id-column=sku"], "no column 'sku'. Its columns are 'id', 'text'"),
        ("a.png,a cat\nb.png,a dog", [], "no header"),
        ('id,text\n1,a\n2,"b\n3,c\n', [], "from line 3"),
    ],
)
def test_what_is_ambiguous_is_refused(command, content, flags, cause):
    Path("t.csv").write_text(content)
    outcome = command("embed", "t.csv", *flags, "-o", "out.parquet")
    assert (outcome.status, cause in outcome.err) == (1, True), outcome.err
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


def test_named_columns_and_bad_lines(command, client):
    Path("t.csv").write_text("Export\nNr,EN,DE\n01,cat,Katze\n02,dog,Hund, klein\n03,bird,\n")
    Path("t.jsonl").write_text(
        '{"nr": 1.50, "de": "Maus"}\n{"nr": 2,\n{"de": ["a"], "nr": 12345678901234567890123}'
    )
    assert (
        command("embed", "t.csv", "t.jsonl", "--text-column=De", "--id-column=NR", "-o", "out.parquet").status
        == 3
    )
    assert pq.read_schema("out.parquet").names == ["id", "text_vector", "error", "source", "stamp"]
    assert column("id") == ["01", "t.csv#2", "03", "1.50", "t.jsonl#2", "12345678901234567890123"]
    assert [error and error[:21] for error in column("error")] == [
        *(None, "line 4 has more cells", "the row has no text"),
        *(None, "line 2 is not a JSON ", "a text is a string, n"),
    ]
    assert_allclose(column("text_vector")[::3], client.encode(["Katze", "Maus"]), atol=1e-5)


def test_a_strange_path_costs_one_row(command):
    save_photos("img", [0])
    json_lines("t.jsonl", ["\ud800.png", "a\\" * 5000, FILES[0]])
    assert command("embed", "t.jsonl", "-o", "out.parquet").status == 3
    assert [error is None for error in column("error")] == [False, False, True]


def test_a_folder_of_shards_with_metadata_and_a_damaged_one(command, sent):
    Path("set/b").mkdir(parents=True)
    for seed, name in enumerate(["a", "b/a", "c"]):
        tar(f"set/{name}.tar", {f"{seed}.png": png(seed), f"{seed}x.png": png(9)})
        parquet(f"set/{name}.parquet", caption=["metadata"])
    Path("set/b/a.tar").write_bytes(Path("set/b/a.tar").read_bytes()[:600])
    outcome = command("embed", "set", "set/c.tar", "-o", "set/out.parquet")
    assert (outcome.status, "cannot read set/b/a.tar" in outcome.err) == (3, True)
    assert column("id", "set/out.parquet") == ["0", "0x", "2", "2x"]

    Path("set").rename("moved")
    Path("moved/set.parquet").hardlink_to("moved/out.parquet")
    Path("moved/c.tar").rename("moved/d.tar")
    sent.clear()
    command("embed", "moved", "-o", "moved/set.parquet")
    assert (column("source", "moved/set.parquet"), sent) == (["a.tar#1", "a.tar#2", "d.tar#1", "d.tar#2"], [])


def test_a_shard_that_was_deleted_to_make_room_keeps_its_rows(command):
    for name, texts in {"a": ["yes", "no"], "b": ["yes", "maybe"]}.items():
        parquet(f"{name}.parquet", text=texts)
        command("embed", f"{name}.parquet", "-o", "out.parquet")
        Path(f"{name}.parquet").unlink()
    assert sorted(column("id")) == ["a.parquet#1", "a.parquet#2", "b.parquet#1", "b.parquet#2"]


def test_a_folder_of_photos_and_a_list_as_parquet(command, client, sent):
    names = save_photos("photos", range(2))
    Path("photos/caf\udce9.png").write_bytes(png(5))
    Path("photos/empty.png").touch()
    Path("photos/metadata.csv").write_text("file_name,text\n0001.png,a dog")
    Path("labels.txt").write_text("a cat")
    ids = [*names, "photos/caf\\xe9.png", "photos/empty.png", "a cat"]
    for _ in range(2):
        sent.clear()
        assert command("embed", "photos", "labels.txt", "-o", "out.parquet").status == 3
        assert (column("id"), column("error")) == (ids, [None, None, None, "the file is empty", None])
    assert not any(sent)
    Path("photos/empty.png").write_bytes(png(3))
    assert command("embed", "photos", "-o", "out.parquet").status == 0
    assert_allclose(column("image_vector")[:4], client.encode(map(png, [0, 1, 5, 3])), atol=1e-5)
    assert_allclose(column("text_vector")[4], client.encode("a cat"), atol=1e-5)

    command("embed", "photos", "--text-column=text", "-o", "captions.parquet")
    assert column("id", "captions.parquet") == ["0001.png"]


@pytest.mark.parametrize("output", ["out.parquet", "out.npz"])
def test_an_edited_table_encodes_only_what_changed(command, client, sent, output):
    def run(**texts):
        parquet("in.parquet", id=list(texts), review=list(texts.values()))
        sent.clear()
        command("embed", "in.parquet", "-o", output)
        encoded = list(filter(None, sent))
        if output == "out.npz":
            found = dict(zip(np.load(output)["names"], np.load(output)["vectors"], strict=True))
            assert not any(np.load(output)["paths"])
        else:
            found = dict(zip(column("id"), column("text_vector"), strict=True))
        good = {name: Text(text) for name, text in texts.items() if text}
        assert {name for name, vector in found.items() if vector is not None} == good.keys()
        assert_allclose([found[name] for name in good], client.encode(good.values()), atol=1e-5)
        return encoded

    assert run(a="one", b="two", c="three") == ["one", "two", "three"]
    assert run(z="zero", a="one", b="2", c="three") == ["zero", "2"]
    assert run(c="three", z="zero") == []
    assert run(renamed="three", z="") == []


def test_an_npz_takes_a_tables_images_and_a_missing_file_loses_nothing(command):
    save_photos("img", range(3))
    Path("t.csv").write_text(CLEAN)
    assert "write a .parquet" in command("embed", "t.csv", "-o", "out.npz").refusal
    assert command("embed", "t.csv", "--text-column=", "-o", "out.npz").status == 0
    assert command("rank", FILES[1], "out.npz").out.splitlines()[1].split() == ["1.0000", "1e3"]

    command("embed", "t.csv", "-o", "out.parquet")
    before = Path("out.parquet").read_bytes()
    Path("img").rename("unmounted")
    assert command("embed", "t.csv", "-o", "out.parquet").status == 3
    assert Path("out.parquet").read_bytes() == before


def test_a_killed_run_goes_on(command, client, server):
    images = [png(seed) for seed in range(80)]
    parquet("in.parquet", id=range(81), image=[b"junk", *images], text=["a cat"] * 81)
    line = ["embed", "in.parquet", "-o", "out.parquet"]
    killing = [sys.executable, "-c", HALTING.replace("SIGSTOP", "SIGKILL"), *line, "--server", server.grpc]
    assert subprocess.run(killing, env=environment()).returncode == -9
    assert not Path("out.parquet").exists()
    assert "31 new, 49 done before, 1 failed" in command(*line).err
    assert column("id") == list(map(str, range(81)))
    assert_allclose(column("image_vector")[1:], client.encode(images), atol=1e-5)


def test_a_file_that_would_lose_something_is_left_as_it_is(command):
    parquet("in.parquet", text=["a cat"])
    assert "not an output of" in command("embed", "in.parquet", "-o", "in.parquet").refusal
    command("embed", "in.parquet", "-o", "out.parquet")
    table = pq.read_table("out.parquet")
    for changed, cause in [
        (table.append_column("mine", [[1]]), "columns that would be lost (mine)"),
        (
            table.replace_schema_metadata(table.schema.metadata | {b"format_version": b"2"}),
            "upgrade twinlens",
        ),
        (
            table.replace_schema_metadata(table.schema.metadata | {b"fingerprint": b"other"}),
            "cannot be compared",
        ),
    ]:
        pq.write_table(changed, "out.parquet")
        outcome = command("embed", "in.parquet", "-o", "out.parquet")
        assert (outcome.status, cause in outcome.err) == (1, True)
        assert pq.read_table("out.parquet").equals(changed, check_metadata=True)


def test_pyarrow_is_imported_only_for_parquet(command, server):
    Path("t.csv").write_text("id,text\n1,a cat")
    code = "import sys, twinlens.cli.classify, twinlens.cli as cli; sys.exit(cli.main() or 'pyarrow' in sys.modules)"
    line = [sys.executable, "-c", code, "embed", "t.csv", "-o", "out.npz", "--server", server.grpc]
    assert subprocess.run(line, env=environment()).returncode == 0
