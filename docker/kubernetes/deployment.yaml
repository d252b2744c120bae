apiVersion: apps/v1
kind: Deployment
metadata:
  name: quantrt
spec:
  # No replica count: the autoscaler owns it, and each apply would reset it.
  selector:
    matchLabels:
      app.kubernetes.io/name: quantrt
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  # The start-up probe's limit, and time to pull the image.
  progressDeadlineSeconds: 9000
  template:
    metadata:
      labels:
        app.kubernetes.io/name: quantrt
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Else the Service named quantrt sets QUANTRT_PORT to a URL, and the server does not start.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The stop delay, 20 s for open requests, and time to free the GPU.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: quantrt
      containers:
        - name: quantrt
          image: quantrt
          env:
            - name: QUANTRT_STOP_DELAY
              value: "15"
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
              nvidia.com/gpu: 1
            limits:
              memory: 8Gi
              nvidia.com/gpu: 1
          # 125 minutes: the first start builds the engine, for which the limit is two hours.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 1500
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: bundles, mountPath: /models, readOnly: true}
            - {name: engines, mountPath: /cache}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: bundles
          persistentVolumeClaim: {claimName: quantrt-bundles, readOnly: true}
        - name: engines
          persistentVolumeClaim: {claimName: quantrt-engines}
        - name: scratch
          emptyDir: {}
