# Two devices at once. Each piece of work goes to the replica that will finish it first.
jtype: Flow
with:
  backend: ["onnxruntime:cuda:0", "openvino:CPU"]
executors:
  - {name: split, uses: twinlens.executors.Split}
  - {name: preprocess, uses: twinlens.executors.Preprocess}
  - {name: encode, uses: twinlens.executors.Encode}
  - {name: rank, uses: twinlens.executors.Rank}
