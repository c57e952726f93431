{{- range $name := list "web" "worker" }}
{{- $it := list $ $name }}
{{- $part := get $.Values $name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stockade.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $part.replicas }}
  # A drain needs a worker, also while the workers are being replaced.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "stockade.selector" $it | nindent 6 }}
  template:
    {{- include "stockade.pod" $it | nindent 4 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "stockade.selector" $it | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: {{ $name }}
          {{- include "stockade.image" $ | nindent 10 }}
          args: [{{ $name }}]
          envFrom:
            - secretRef: {name: {{ quote $.Values.secrets.urls }}}
          env:
            # By name too. Without one, the Pod would start and keep that data in its own scratch folder.
            {{- range list "STOCKADE_DATABASE_URL" "STOCKADE_REDIS_URL" "STOCKADE_STORAGE_URL" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ quote $.Values.secrets.urls }}, key: {{ . }}}
            {{- end }}
            - {name: STOCKADE_PUBLIC_URL, value: {{ quote $.Values.publicUrl }}}
            - {name: STOCKADE_NODE_URL, value: none}
            - {name: STOCKADE_NODE_POOL, value: "tls://{{ include "stockade.poolHost" $ }}:7443"}
            - {name: STOCKADE_CLIENT_CERTS, value: /keys}
            - {name: STOCKADE_SECRET_KEY_FILE, value: /keys/secret.key}
            - {name: STOCKADE_KEY_FILE, value: /keys/credentials.key}
            {{- include "stockade.settings" $it | indent 12 }}
          {{- if eq $name "web" }}
          ports:
            - {name: http, containerPort: 8000}
          # Not /healthz, which would take away the admin pages just when the nodes are down.
          startupProbe:
            httpGet: &answers
              port: http
              path: /static/img/logo.svg
              httpHeaders: [{name: Host, value: localhost}]
            periodSeconds: 2
            timeoutSeconds: 5
            # It may have to copy and migrate the database.
            failureThreshold: 900
          readinessProbe: {httpGet: *answers, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: *answers, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          # Until proxies have heard that it is stopping, they still send it requests.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- else }}
          # It needs no other probe: it takes no requests, and exits if any of its threads ends.
          startupProbe:
            exec:
              command: [test, -s, /data/stockade/worker.pid]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 900
          {{- end }}
          resources: {{ toJson $part.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: scratch, mountPath: /data}
            {{- range $part.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: keys
          secret: {secretName: {{ quote $.Values.secrets.consoleKeys }}, defaultMode: 0440}
        # Uploads and publications pass through here on their way to the bucket.
        - name: scratch
          emptyDir: {}
        {{- range $part.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stockade.metadata" (list . "web") | nindent 2 }}
spec:
  selector:
    {{- include "stockade.selector" (list . "web") | nindent 4 }}
  ports:
    - {name: http, port: 8000}
