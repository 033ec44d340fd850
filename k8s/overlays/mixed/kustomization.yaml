# CPU and GPU pools behind the one encode Service. For another pool, copy gpu/ and change its names and component.
resources:
  - ../../base
  - gpu
