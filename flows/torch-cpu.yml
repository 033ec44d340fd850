# The modules of transformers or open_clip on the CPU. Needs the torch extra.
jtype: Flow
with:
  backend: torch:cpu
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
