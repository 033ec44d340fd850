# Written by k8s/generate.py. Change the Flow or an overlay, not this file.
apiVersion: v1
kind: Service
metadata:
  name: twinlens-index
  labels:
    app.kubernetes.io/name: twinlens
    app.kubernetes.io/component: index
spec:
  selector:
    app.kubernetes.io/name: twinlens
    app.kubernetes.io/component: index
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
  name: twinlens-index
  labels:
    app.kubernetes.io/name: twinlens
    app.kubernetes.io/component: index
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: twinlens
      app.kubernetes.io/component: index
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: twinlens-index
  labels:
    app.kubernetes.io/name: twinlens
    app.kubernetes.io/component: index
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: twinlens
      app.kubernetes.io/component: index
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 35
  template:
    metadata:
      labels:
        app.kubernetes.io/name: twinlens
        app.kubernetes.io/component: index
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: twinlens
            app.kubernetes.io/component: index
      initContainers:
      - name: build
        image: twinlens
        imagePullPolicy: IfNotPresent
        args:
        - build
        - /etc/twinlens/flow.yml
        env:
        - name: TWINLENS_STAGE
          value: index
        - name: TWINLENS_PORT
          value: '51000'
        - name: TWINLENS_HTTP_PORT
          value: '51001'
        - name: TWINLENS_INDEX
          valueFrom:
            secretKeyRef:
              name: twinlens
              key: index
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: model
          mountPath: /cache
          readOnly: false
        - name: flow
          mountPath: /etc/twinlens
          readOnly: true
        - name: tmp
          mountPath: /tmp
        resources:
          requests:
            cpu: 250m
            memory: 128Mi
          limits:
            cpu: '2'
            memory: 6Gi
      containers:
      - name: serve
        image: twinlens
        imagePullPolicy: IfNotPresent
        args:
        - serve
        - /etc/twinlens/flow.yml
        env:
        - name: TWINLENS_STAGE
          value: index
        - name: TWINLENS_PORT
          value: '51000'
        - name: TWINLENS_HTTP_PORT
          value: '51001'
        - name: TWINLENS_INDEX
          valueFrom:
            secretKeyRef:
              name: twinlens
              key: index
        - name: TWINLENS_API_KEY
          valueFrom:
            secretKeyRef:
              name: twinlens
              key: api-key
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: model
          mountPath: /cache
          readOnly: true
        - name: flow
          mountPath: /etc/twinlens
          readOnly: true
        - name: tmp
          mountPath: /tmp
        ports:
        - name: grpc
          containerPort: 51000
        - name: http
          containerPort: 51001
        resources:
          requests:
            cpu: 250m
            memory: 256Mi
          limits:
            cpu: '1'
            memory: 2Gi
        startupProbe:
          grpc:
            port: 51000
            service: ''
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 900
        readinessProbe:
          grpc:
            port: 51000
            service: ''
          periodSeconds: 5
          timeoutSeconds: 3
          failureThreshold: 3
        livenessProbe:
          grpc:
            port: 51000
            service: liveness
          periodSeconds: 10
          timeoutSeconds: 3
          failureThreshold: 12
      volumes:
      - name: model
        persistentVolumeClaim:
          claimName: twinlens-model
      - name: flow
        configMap:
          name: twinlens-flow
      - name: tmp
        emptyDir: {}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: twinlens-index
  labels:
    app.kubernetes.io/name: twinlens
    app.kubernetes.io/component: index
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: twinlens-index
  minReplicas: 1
  maxReplicas: 4
  metrics:
  - type: Resource
    resource:
      name: cpu
      target:
        type: Utilization
        averageUtilization: 70
