# An NVIDIA GPU through TensorRT. The first start builds its engines, which takes minutes.
jtype: Flow
with:
  backend: onnxruntime:tensorrt:0
