# A Mac's GPU, through torch. Needs the torch extra.
jtype: Flow
with:
  backend: torch:mps
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess, replicas: 2}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
