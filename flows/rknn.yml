# A Rockchip NPU. Needs a model compiled for its SoC: see docs/edge.md.
jtype: Flow
with:
  backend: rknn
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
