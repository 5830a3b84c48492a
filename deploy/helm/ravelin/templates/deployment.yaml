{{- /* The time for the Service to stop sending connections to a pod, before that gets SIGTERM. */}}
{{- $delay := 5 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "ravelin.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # A new replica is there first, to take the sandboxes of the old one.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "ravelin.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ravelin.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pod's first process then reaps the processes of a sandbox whose launcher was killed.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ add $delay .Values.drainSeconds .Values.parkSeconds }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each new pod would let the group write to the whole store, which Ravelin refuses.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      containers:
        - name: ravelin
          image: {{ printf "%s:%s" (required "set image.repository to an image that was built from deploy/Dockerfile" .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [ravelin, serve]
          args:
            - --listen=0.0.0.0:3000
            - --cluster=$(POD_IP):3001
            - --instance={{ .Release.Name }}
            - --templates=/run/ravelin/templates
            - --max-sandboxes={{ int .Values.maxSandboxes }}
            - --max-saved={{ .Values.maxSaved }}
            - --drain-time={{ int .Values.drainSeconds }}s
            {{- with .Values.domain }}
            - --domain={{ . }}
            {{- end }}
            {{- if .Values.keysSecret }}
            - --keys=/run/ravelin/keys/keys.toml
            {{- end }}
            {{- if .Values.tlsSecret }}
            {{- $_ := required "tlsSecret needs domain, such as sandbox.example.org" .Values.domain }}
            - --tls-cert=/run/ravelin/tls/tls.crt
            - --tls-key=/run/ravelin/tls/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: RAVELIN_HOME
              value: /var/lib/ravelin/store
            - name: RAVELIN_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "ravelin.apiKeySecret" . | quote }}, key: key}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: api, containerPort: 3000}
            - {name: replicas, containerPort: 3001}
          # A replica pulls the images of its templates before it answers.
          startupProbe:
            httpGet: {path: /health, port: api, scheme: {{ include "ravelin.scheme" . }}}
            periodSeconds: 1
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /ready, port: api, scheme: {{ include "ravelin.scheme" . }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          # A restart ends the running sandboxes, so a busy replica is given two minutes.
          livenessProbe:
            httpGet: {path: /health, port: api, scheme: {{ include "ravelin.scheme" . }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          lifecycle:
            preStop:
              sleep: {seconds: {{ $delay }}}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No sandbox is shown /run, /tmp or the store.
          volumeMounts:
            - {name: store, mountPath: /var/lib/ravelin}
            - {name: scratch, mountPath: /tmp}
            - {name: templates, mountPath: /run/ravelin/templates, readOnly: true}
            {{- if .Values.keysSecret }}
            - {name: keys, mountPath: /run/ravelin/keys, readOnly: true}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /run/ravelin/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: {{ .Values.storage.existingClaim | default .Release.Name | quote }}}
        - name: scratch
          emptyDir: {}
        - name: templates
          configMap: {name: {{ .Release.Name }}-templates}
        {{- with .Values.keysSecret }}
        - name: keys
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
