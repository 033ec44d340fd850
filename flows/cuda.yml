# An NVIDIA GPU through ONNX Runtime. Decoding is then the limit: give preprocess a replica for every four cores.
jtype: Flow
with:
  backend: onnxruntime:cuda:0
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess, replicas: 4}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
