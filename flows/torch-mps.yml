# A Mac's GPU, through torch. Needs the torch extra.
jtype: Flow
with:
  backend: torch:mps
