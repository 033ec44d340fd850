# An NVIDIA GPU through ONNX Runtime.
jtype: Flow
with:
  backend: onnxruntime:cuda:0
