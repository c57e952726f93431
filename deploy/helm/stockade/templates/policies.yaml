{{- if .Values.networkPolicies }}
{{- range $name := list "web" "worker" "node" }}
{{- $part := get $.Values $name }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stockade.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stockade.selector" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress{{ if hasKey $part "egress" }}, Egress{{ end }}]
  {{- if eq $name "web" }}
  ingress:
    - from: {{ toJson $part.from }}
      ports:
        - {protocol: TCP, port: 8000}
  {{- else if eq $name "node" }}
  ingress:
    - from:
        {{- range list "web" "worker" }}
        - podSelector:
            matchLabels:
              {{- include "stockade.selector" (list $ .) | nindent 14 }}
        {{- end }}
      ports:
        - {protocol: TCP, port: 7443}
  {{- end }}
  {{- with $part.egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
