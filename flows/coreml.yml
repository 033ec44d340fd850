# A Mac's GPU and Neural Engine, through ONNX Runtime.
jtype: Flow
with:
  backend: onnxruntime:coreml
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess, replicas: 2}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
