# An NVIDIA GPU through torch, with CUDA graphs. Needs the torch extra.
jtype: Flow
with:
  backend: torch:cuda:0
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
