apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  namespace: stockade
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: worker}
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
        - name: worker
          image: stockade
          args: [worker]
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: urls}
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
