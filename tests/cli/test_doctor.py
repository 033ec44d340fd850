import re

from tests.fixtures.servers import CHECKOUT, run_twinlens
from twinlens.backends import DEVICES, parse_backend
from twinlens.cli import doctor


def rows(output):
    return {
        spec: rest for spec, *rest in (re.split(r" {2,}", line, maxsplit=2) for line in output.splitlines())
    }


def test_it_lists_every_device_with_its_precisions_or_a_reason_and_a_fix():
    done = run_twinlens("doctor", CUDA_VISIBLE_DEVICES="")
    found = rows(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert list(found) == list(DEVICES)
    assert found["onnxruntime:cpu"] == ["usable", "fp32, int8"]
    assert found["torch:cuda:0"][0] == "unusable"
    assert "; install NVIDIA's driver" in found["torch:cuda:0"][1]


def test_a_runtime_that_aborts_or_is_broken_costs_only_its_own_line(tmp_path):
    # Aborts as a bad GPU driver does: only when the GPU is looked for.
    (tmp_path / "openvino.py").write_text(
        "import os\n"
        "print('chatter', end='')\n"
        "class Core:\n"
        "    available_devices = property(lambda self: os.abort())\n"
        "    def get_property(self, *_): return ['FP32']\n"
    )
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so: cannot open\\nshared object')")
    done = run_twinlens("doctor", "openvino:GPU,openvino:CPU", "torch", PYTHONPATH=f"{tmp_path}:{CHECKOUT}")
    found = rows(done.stdout)
    assert done.returncode == 1
    assert found["openvino:GPU"][1].startswith("its check crashed (Abort")
    assert found["openvino:CPU"] == ["usable", "fp32"]
    assert "cannot open shared object; install twinlens with its [torch] extra" in found["torch:cpu"][1]


def test_a_runtime_that_hangs_is_given_up_on(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "_PATIENCE_SECONDS", 0.5)
    finding = doctor._examine(parse_backend("torch:cpu"))
    assert not finding.usable
    assert "gave no answer" in finding.detail
