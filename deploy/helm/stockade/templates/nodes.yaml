{{- $it := list . "node" }}
{{- $node := .Values.node -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "stockade.metadata" $it | nindent 2 }}
spec:
  {{- if not .Values.autoscaler.enabled }}
  replicas: {{ $node.replicas }}
  {{- end }}
  serviceName: {{ .Release.Name }}-nodes
  # So that one broken node does not keep the pool from growing. Updates still go one Pod at a time.
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: {{ $node.storage.whenScaled }}}
  selector:
    matchLabels:
      {{- include "stockade.selector" $it | nindent 6 }}
  template:
    {{- include "stockade.pod" $it | nindent 4 }}
      # After the drain, the node has yet to stop and end its sandboxes.
      terminationGracePeriodSeconds: {{ add $node.drainSeconds 60 }}
      {{- if $node.onePerMachine }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "stockade.selector" $it | nindent 18 }}
      {{- end }}
      containers:
        - name: node
          {{- include "stockade.image" . | nindent 10 }}
          args: [node, --in-container]
          env: &settings
            - name: STOCKADE_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- range list "STOCKADE_NODE_LISTEN" "STOCKADE_NODE_PROBES" }}
            - name: {{ . }}
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- end }}
            - {name: STOCKADE_NODE_CERTS, value: /keys}
            # Nodes that each fetched their own gVisor could not restore each other's snapshots.
            - {name: STOCKADE_GVISOR_URL, value: none}
            - {name: STOCKADE_IMAGE_WAIT_SECONDS, value: "60"}
            {{- include "stockade.settings" $it | indent 12 }}
          ports:
            - {name: tls, containerPort: 7443}
            - {name: probes, containerPort: 7445}
          startupProbe:
            httpGet: {port: probes, path: /alive}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div $node.startSeconds 2 }}
          # A rolling update waits for this before it drains the next node.
          readinessProbe:
            httpGet: {port: probes, path: /ready}
            periodSeconds: 2
            timeoutSeconds: 5
          # Slow to act, since a new container has none of the old one's sandboxes.
          livenessProbe:
            httpGet: {port: probes, path: /alive}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 10
          lifecycle:
            preStop:
              exec:
                # Kubernetes would drop its output, which names the sessions that are left.
                command: [sh, -c, "exec stockade drain --timeout {{ int $node.drainSeconds }} >/proc/1/fd/2 2>&1"]
          # Sessions are admitted up to the limit, so the machine must really have that much.
          {{- $reserved := dict "requests" (dict "memory" $node.resources.limits.memory) }}
          resources: &resources {{ mergeOverwrite (deepCopy $node.resources) $reserved | toJson }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          volumeMounts: &mounts
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: data, mountPath: /data}
            {{- range $node.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      {{- with $node.defaultImage }}
      initContainers:
        - name: default-image
          {{- include "stockade.image" $ | nindent 10 }}
          command:
            - sh
            - -c
            - stockade image ls | grep -q '^default ' || stockade image import default "$0"
            - {{ quote . }}
          env: *settings
          resources: *resources
          securityContext: {runAsUser: 0, runAsGroup: 0, allowPrivilegeEscalation: false}
          volumeMounts: *mounts
      {{- end }}
      volumes:
        - name: keys
          secret: {secretName: {{ quote .Values.secrets.nodeKeys }}, defaultMode: 0400}
        {{- range $node.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $node.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $node.storage.size }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-nodes
  labels:
    {{- include "stockade.selector" $it | nindent 4 }}
spec:
  clusterIP: None
  # A node becomes ready only once the worker has found it, and the worker must reach it to drain it.
  publishNotReadyAddresses: true
  selector:
    {{- include "stockade.selector" $it | nindent 4 }}
  ports:
    - {name: tls, port: 7443}
