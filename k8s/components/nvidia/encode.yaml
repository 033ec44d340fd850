apiVersion: apps/v1
kind: Deployment
metadata:
  name: twinlens-encode
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: build
          image: twinlens-cuda
          env:
            - {name: TWINLENS_BACKEND, value: "onnxruntime:cuda:0"}
          resources:
            limits: {nvidia.com/gpu: 1}
      containers:
        - name: serve
          image: twinlens-cuda
          env:
            - {name: TWINLENS_BACKEND, value: "onnxruntime:cuda:0"}
          resources:
            requests: {cpu: 1, memory: 3Gi}
            limits: {memory: 6Gi, nvidia.com/gpu: 1}
