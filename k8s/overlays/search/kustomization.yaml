# Written by k8s/generate.py. Change the Flow or an overlay, not this file.
namespace: twinlens
resources:
- ../../base
- stage-index.yaml
configMapGenerator:
- name: twinlens-flow
  files:
  - flow/flow.yml
  namespace: twinlens
  behavior: replace
