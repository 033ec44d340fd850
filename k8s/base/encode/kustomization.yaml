# Written by k8s/generate.py. Change the Flow or an overlay, not this file.
namespace: twinlens
resources:
- pools.yaml
