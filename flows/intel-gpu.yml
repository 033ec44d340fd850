# An Intel GPU, through OpenVINO.
jtype: Flow
with:
  backend: openvino:GPU
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess, replicas: 2}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
