# An NVIDIA GPU through TensorRT. The first start builds its engines, which takes minutes.
jtype: Flow
with:
  backend: onnxruntime:tensorrt:0
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
