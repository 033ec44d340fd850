# Written by k8s/generate.py. Change the Flow or an overlay, not this file.
namespace: twinlens
resources:
- shared.yaml
- gateway.yaml
- stage-split.yaml
- stage-preprocess.yaml
- stage-encode.yaml
- stage-rank.yaml
- encode
configMapGenerator:
- name: twinlens-flow
  files:
  - flow/flow.yml
