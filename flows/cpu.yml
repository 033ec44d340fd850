# The fastest back end on the processor, even beside a GPU.
jtype: Flow
with:
  backend: cpu
