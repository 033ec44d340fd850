# An NVIDIA GPU through ONNX Runtime.
jtype: Flow
with:
  backend: onnxruntime:cuda:0
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
