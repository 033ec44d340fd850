# Written by k8s/generate.py. Change the Flow or an overlay, not this file.
# The default Flow with an index, for /index, /search and /delete. Give it --index PATH or postgresql://...
jtype: Flow
executors:
  - name: split
    uses: twinlens.executors.Split
  - name: preprocess
    uses: twinlens.executors.Preprocess
  - name: encode
    uses: twinlens.executors.Encode
  - name: rank
    uses: twinlens.executors.Rank
  - name: index
    uses: twinlens.executors.Index
