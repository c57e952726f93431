{{- with .Values.autoscaler }}
{{- if .enabled -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "stockade.metadata" (list $ "node") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $.Release.Name }}-node}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ quote .metric }}
          selector: {matchLabels: {{ toJson .selector }}}
        target: {type: AverageValue, averageValue: {{ mul .targetPercent 10 }}m}
  behavior:
    # One at a time, since each moves its sessions to the others.
    scaleDown:
      stabilizationWindowSeconds: {{ .scaleDownSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
{{- end }}
