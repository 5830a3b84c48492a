{{- define "ravelin.selector" -}}
app.kubernetes.io/name: ravelin
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ravelin.labels" -}}
{{ include "ravelin.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "ravelin.apiKeySecret" -}}
{{ .Values.apiKeySecret | default (printf "%s-key" .Release.Name) }}
{{- end }}

{{- define "ravelin.scheme" -}}
{{ if .Values.tlsSecret }}HTTPS{{ else }}HTTP{{ end }}
{{- end }}
