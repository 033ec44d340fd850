# An NVIDIA GPU through torch, with CUDA graphs. Needs the torch extra.
jtype: Flow
with:
  backend: torch:cuda:0
