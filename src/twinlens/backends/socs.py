"""Which Rockchip SoC this is, found without loading RKNN."""

from pathlib import Path

from twinlens.wire.errors import Code, ServiceError

NPU_CORES = {"rk3562": 1, "rk3566": 1, "rk3568": 1, "rk3576": 2, "rk3588": 3}
# Rockchip documents the choice of a core for this one only.
PINNABLE = "rk3588"
DEVICE_TREE = Path("/proc/device-tree/compatible")


def known(soc: str) -> str:
    if soc.lower() not in NPU_CORES:
        raise ServiceError(Code.SETUP, f"RKNN has no SoC {soc!r}: choose from {', '.join(NPU_CORES)}")
    return soc.lower()


def detect() -> str | None:
    try:
        compatible = DEVICE_TREE.read_bytes()
    except OSError:
        return None
    # No terminator in the match, so that a variant such as the RK3588S counts as its family.
    return next((soc for soc in NPU_CORES if f"rockchip,{soc}".encode() in compatible), None)


def resolve(device: str) -> str:
    """The SoC that `device` names, or the detected one if it is empty."""
    detected = detect()
    if not device:
        if detected is None:
            raise ServiceError(
                Code.SETUP,
                f"{DEVICE_TREE} names no Rockchip SoC with an NPU: "
                "if a container hides it, name it as in rknn:rk3588",
            )
        return detected
    soc = known(device)
    if detected not in (None, soc):
        raise ServiceError(Code.SETUP, f"This SoC is an {detected}, not an {soc}: use rknn:{detected}")
    return soc
