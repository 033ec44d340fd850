# What changes when an encode pod owns a device.
kind: Component
patches:
  # There may be no spare device for a new pod until an old one has gone.
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: twinlens-encode}
      spec:
        strategy:
          rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # Processor time says nothing of how busy the device is. This metric needs an adapter for Prometheus.
  - patch: |
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: twinlens-encode}
      spec:
        metrics:
          - type: Pods
            pods:
              metric: {name: twinlens_queue_depth}
              target: {type: AverageValue, averageValue: "2"}
