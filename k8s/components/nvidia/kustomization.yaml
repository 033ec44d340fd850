kind: Component
components:
  - ../accelerator
patches:
  - path: encode.yaml
