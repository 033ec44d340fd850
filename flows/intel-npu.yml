# An Intel NPU, through OpenVINO.
jtype: Flow
with:
  backend: openvino:NPU
