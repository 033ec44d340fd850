# A Mali GPU for images, and the CPU for texts. Needs a model with an Arm NN network: see docs/edge.md.
jtype: Flow
with:
  backend: armnn
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
