# Two devices at once. Each piece of work goes to the replica that will finish it first.
jtype: Flow
with:
  backend: ["onnxruntime:cuda:0", "openvino:CPU"]
