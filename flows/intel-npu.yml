# An Intel NPU, through OpenVINO.
jtype: Flow
with:
  backend: openvino:NPU
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
