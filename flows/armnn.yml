# A Mali GPU for images, and the CPU for texts. Needs a model with an Arm NN network: see docs/edge.md.
jtype: Flow
with:
  backend: armnn
