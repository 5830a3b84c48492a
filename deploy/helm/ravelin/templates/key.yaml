{{- if not .Values.apiKeySecret }}
{{- $name := include "ravelin.apiKeySecret" . }}
{{- $new := randBytes 32 | sha256sum | trunc 40 | printf "e2b_%s" | b64enc }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "ravelin.labels" . | nindent 4 }}
data:
  # An upgrade keeps the key.
  key: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "key" $new }}
{{- end }}
