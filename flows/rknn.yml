# A Rockchip NPU. Needs a model compiled for its SoC: see docs/edge.md.
jtype: Flow
with:
  backend: rknn
