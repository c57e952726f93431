# There is one node. Sandboxes run on while it restarts.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: node
  namespace: stockade
spec:
  replicas: 1
  serviceName: node
  selector:
    matchLabels: {app.kubernetes.io/name: node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: node}
    spec:
      serviceAccountName: node
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: default-image
          image: stockade
          command:
            - sh
            - -c
            - stockade image ls | grep -q '^default ' || stockade image import default "$DEFAULT_IMAGE"
          envFrom: &settings
            - configMapRef: {name: settings}
          env:
            - &registry {name: REGISTRY_AUTH_FILE, value: /keys/.dockerconfigjson}
          resources: &resources
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 8Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: scratch, mountPath: /var/tmp}
      containers:
        - name: node
          image: stockade
          args: [node]
          envFrom: *settings
          env:
            - *registry
            - {name: STOCKADE_NODE_LISTEN, value: "0.0.0.0:7443"}
            - {name: STOCKADE_NODE_CERTS, value: /keys}
            - name: STOCKADE_KUBERNETES_CANARY
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: tls, containerPort: 7443}
          readinessProbe:
            tcpSocket: {port: tls}
            periodSeconds: 2
          resources: *resources
          securityContext: *confined
          volumeMounts: *mounts
      volumes:
        - name: keys
          projected:
            defaultMode: 0440
            sources:
              - secret: {name: node-keys}
              - secret: {name: registry, optional: true}
        - name: scratch
          emptyDir: {}
  # Its images, its record of each session, and commands' output and recordings.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: node
  namespace: stockade
spec:
  selector: {app.kubernetes.io/name: node}
  ports:
    - {name: tls, port: 7443}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: node
  namespace: stockade
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: node}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [web, worker]}
      ports:
        - {protocol: TCP, port: 7443}
    # Open to all: only the sandboxes' own policy may be what stops the canary.
    - ports:
        - {protocol: TCP, port: 7444}
