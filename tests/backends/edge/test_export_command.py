import pytest

from tests.fixtures.servers import run_twinlens
from twinlens.backends.rknn import binary_name
from twinlens.model import load_model
from twinlens.model.spec import TOWERS

pytestmark = pytest.mark.vendor


def test_export_with_rknn_makes_one_folder_for_the_board(tiny_clip, rknn_python, cache_dir, tmp_path):
    done = run_twinlens(
        "export", tiny_clip, tmp_path, "--rknn=RK3576", f"--rknn-python={rknn_python}", timeout=600
    )
    assert done.returncode == 0, done.stderr
    model = load_model(str(tmp_path), cache_dir)
    for name in (binary_name(tower, "rk3576") for tower in TOWERS):
        assert (model.source / name).read_bytes().startswith(b"RKNN")
        assert f"{name}: least cosine" in done.stdout
