{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $.Release.Name }}
  labels: {{- include "ravelin.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- range $resource, $percentage := pick . "cpu" "memory" }}
    {{- if $percentage }}
    - type: Resource
      resource:
        name: {{ $resource }}
        target: {type: Utilization, averageUtilization: {{ $percentage }}}
    {{- end }}
    {{- end }}
    {{- with .load }}
    - type: Pods
      pods:
        metric: {name: ravelin_load}
        target: {type: AverageValue, averageValue: {{ quote . }}}
    {{- end }}
  behavior:
    # The sandboxes of a replica that is taken away move to the others, so they go one at a time.
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
