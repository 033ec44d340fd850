resources:
  - ../../../base/encode
components:
  - ../../../components/nvidia
nameSuffix: -gpu
labels:
  - pairs: {twinlens/pool: gpu}
    includeSelectors: true
