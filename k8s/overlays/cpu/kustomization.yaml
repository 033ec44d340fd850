# Encode runs the fastest back end that each node's processor has.
resources:
  - ../../base
