"""A library's tower on a device, taking what twinlens sends."""

import torch

from twinlens.backends.base import Placement
from twinlens.model.spec import ModelSpec, Tower

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Network:
    """Turns uint8 pixels or int32 ids into fp32 vectors. It never waits for the device, so CUDA can record it."""

    def __init__(self, module: torch.nn.Module, spec: ModelSpec, tower: Tower, placement: Placement) -> None:
        self.spec, self.tower = spec, tower
        self.device = torch.device(placement.spec.device)
        self.description = f"{placement.spec} {placement.precision}"
        self._on_gpu = not placement.spec.shares_processor
        self._type = _TYPES[placement.precision]
        self._module = module.to(self.device, self._type)
        self._mean, self._std = 255 * torch.tensor([spec.image.mean, spec.image.std], device=self.device)

    def close(self) -> None:
        """Free the weights, which a cycle among the library's modules may hold, and torch's spare memory."""
        self._module.to("meta")
        if self._on_gpu:
            getattr(torch, self.device.type).empty_cache()

    def blank_batch(self, size: int) -> torch.Tensor:
        """On the host."""
        if self.tower == "image":
            return torch.zeros(size, self.spec.image.size, self.spec.image.size, 3, dtype=torch.uint8)
        return torch.zeros(size, self.spec.text.context_length, dtype=torch.int32)

    @torch.no_grad()
    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        if self.tower == "text":
            return self._module(batch.long()).float()
        pixels = ((batch - self._mean) / self._std).to(self._type)
        return self._module(pixels.permute(0, 3, 1, 2)).float()
