from tests.fixtures.servers import run_twinlens


def test_it_repairs_a_damaged_compiled_tower(tiny_siglip2, tmp_path):
    flags = f"--model={tiny_siglip2}", f"--cache-dir={tmp_path}", "--backend=openvino:CPU", "--precision=fp32"
    assert run_twinlens("build", *flags, "--towers=text").stdout == f"{tiny_siglip2} is ready in {tmp_path}\n"
    (blob,) = tmp_path.rglob("network.blob")
    whole = blob.read_bytes()
    damaged = whole[:9000] + b"\xff" * 4096 + whole[13096:]
    blob.write_bytes(damaged)
    assert run_twinlens("build", *flags, "--towers=text").returncode == 0
    assert len(blob.read_bytes()) == len(whole) and blob.read_bytes() != damaged
