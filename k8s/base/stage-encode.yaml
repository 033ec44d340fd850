# Written by k8s/generate.py. Change the Flow or an overlay, not this file.
apiVersion: v1
kind: Service
metadata:
  name: twinlens-encode
  labels:
    app.kubernetes.io/name: twinlens
    app.kubernetes.io/component: encode
spec:
  selector:
    app.kubernetes.io/name: twinlens
    app.kubernetes.io/component: encode
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
  - name: grpc
    port: 51000
    appProtocol: kubernetes.io/h2c
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: twinlens-encode
  labels:
    app.kubernetes.io/name: twinlens
    app.kubernetes.io/component: encode
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: twinlens
      app.kubernetes.io/component: encode
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
