# The restricted level forbids host paths, so a device plugin must offer /dev/dri as rockchip.com/npu.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: twinlens-encode
spec:
  template:
    spec:
      nodeSelector:
        kubernetes.io/arch: arm64
      initContainers:
        - name: build
          image: twinlens-rknn
          env:
            - {name: TWINLENS_BACKEND, value: "rknn:rk3588"}
            - {name: TWINLENS_BACKEND_OPTIONS, value: rknn.folder=/cache/rknn}
          resources:
            limits: {rockchip.com/npu: 1}
      containers:
        - name: serve
          image: twinlens-rknn
          env:
            - {name: TWINLENS_BACKEND, value: "rknn:rk3588"}
            - {name: TWINLENS_BACKEND_OPTIONS, value: rknn.folder=/cache/rknn}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {rockchip.com/npu: 1}
