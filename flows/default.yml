# The default Flow. Any flag of `twinlens serve` can be a key under `with`. A Flow that lists no executors has these.
jtype: Flow
with:
  backend: auto
executors:
  - name: split
    uses: twinlens.executors.Split
  - name: preprocess
    uses: twinlens.executors.Preprocess
  - name: encode
    uses: twinlens.executors.Encode
  - name: rank
    uses: twinlens.executors.Rank
