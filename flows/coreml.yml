# A Mac's GPU and Neural Engine, through ONNX Runtime.
jtype: Flow
with:
  backend: onnxruntime:coreml
