apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: stockade
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: web}
  template:
    metadata:
      labels: {app.kubernetes.io/name: web}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: web
          image: stockade
          args: [web]
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: urls}
          ports:
            - {name: http, containerPort: 8000}
          # Not /healthz, which would take away the admin pages just when the node is down.
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: scratch, mountPath: /data}
      volumes:
        - name: keys
          secret: {secretName: console-keys, defaultMode: 0440}
        # Uploads and publications pass through here on their way to the bucket.
        - name: scratch
          emptyDir: {}
---
# Put your TLS ingress in front of this. It must pass websockets, and buffer neither requests nor replies.
# For previews, give it a second host, *.previews.example.net, with a wildcard certificate.
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: stockade
spec:
  selector: {app.kubernetes.io/name: web}
  ports:
    - {name: http, port: 8000}
