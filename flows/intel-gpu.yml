# An Intel GPU, through OpenVINO.
jtype: Flow
with:
  backend: openvino:GPU
