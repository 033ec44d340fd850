# Immich's machine-learning service for smart search: see docs/immich.md.
jtype: Flow
with:
  immich: true
  http_port: 3003
  idle_timeout: 300
