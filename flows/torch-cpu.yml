# The modules of transformers or open_clip on the CPU. Needs the torch extra.
jtype: Flow
with:
  backend: torch:cpu
