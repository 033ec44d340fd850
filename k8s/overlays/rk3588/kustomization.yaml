# Each encode pod has the NPU of one RK3588 board.
resources:
  - ../../base
components:
  - ../../components/rk3588
