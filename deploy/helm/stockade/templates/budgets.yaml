{{- range $name := list "web" "worker" "node" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "stockade.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- if eq $name "worker" }}
  # A node that is evicted with the last worker could not drain.
  minAvailable: 1
  {{- else }}
  maxUnavailable: 1
  {{- end }}
  selector:
    matchLabels:
      {{- include "stockade.selector" (list $ $name) | nindent 6 }}
{{- end }}
