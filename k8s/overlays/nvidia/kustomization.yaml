# Each encode pod has one NVIDIA GPU. The other stages stay on the CPU image.
resources:
  - ../../base
components:
  - ../../components/nvidia
