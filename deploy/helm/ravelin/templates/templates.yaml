apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-templates
  labels: {{- include "ravelin.labels" . | nindent 4 }}
data:
  {{- range $name, $policy := .Values.templates }}
  {{ $name }}.toml: {{ toJson $policy }}
  {{- end }}
