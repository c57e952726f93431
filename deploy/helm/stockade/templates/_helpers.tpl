{{/* The templates that concern one part take (list $ "web"), or "worker" or "node". */}}

{{- define "stockade.selector" -}}
app.kubernetes.io/name: stockade
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "stockade.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
labels:
  {{- include "stockade.selector" . | nindent 2 }}
{{- end }}

{{- define "stockade.poolHost" -}}
{{ .Release.Name }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "stockade.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "stockade.settings" -}}
{{- $values := (first .).Values }}
{{- $own := (get $values (last .)).settings | default dict }}
{{- range $name, $value := mergeOverwrite (deepCopy $values.settings) $own }}
{{/* Through JSON, or Helm would print a large number as 1e+06. */ -}}
- {name: {{ $name | quote }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}

{{/* A Pod template, up to where the parts differ. */}}
{{- define "stockade.pod" -}}
{{- $values := (first .).Values }}
{{- $part := get $values (last .) -}}
metadata:
  labels:
    {{- include "stockade.selector" . | nindent 4 }}
  {{- with $part.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $name, $value := pick $part "nodeSelector" "tolerations" "priorityClassName" "serviceAccountName" }}
  {{ $name }}: {{ toJson $value }}
  {{- end }}
{{- end }}
