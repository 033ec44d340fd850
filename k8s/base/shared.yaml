# Written by k8s/generate.py. Change the Flow or an overlay, not this file.
apiVersion: v1
kind: Namespace
metadata:
  name: twinlens
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: twinlens-model
  labels:
    app.kubernetes.io/name: twinlens
spec:
  accessModes:
  - ReadWriteMany
  resources:
    requests:
      storage: 10Gi
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: twinlens
  labels:
    app.kubernetes.io/name: twinlens
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: twinlens
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: twinlens
          app.kubernetes.io/component: gateway
    ports:
    - port: 51000
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
    ports:
    - port: 51001
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: twinlens-pixels
  labels:
    app.kubernetes.io/name: twinlens
spec:
  podSelector:
    matchExpressions:
    - key: app.kubernetes.io/component
      operator: In
      values:
      - encode
    matchLabels:
      app.kubernetes.io/name: twinlens
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchExpressions:
        - key: app.kubernetes.io/component
          operator: In
          values:
          - preprocess
        matchLabels:
          app.kubernetes.io/name: twinlens
    ports:
    - port: 51000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: twinlens-gateway
  labels:
    app.kubernetes.io/name: twinlens
    app.kubernetes.io/component: gateway
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: twinlens
      app.kubernetes.io/component: gateway
  policyTypes:
  - Ingress
  ingress:
  - ports:
    - port: 51000
    - port: 51001
