# docs/guide/cluster.md explains these settings.

image:
  # Build it from deploy/Dockerfile.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# It has no effect while autoscaling is enabled.
replicas: 3
# For each replica.
maxSandboxes: 200
# For all replicas together. Parked sandboxes need room on the volume beyond it.
maxSaved: 64G

# How long a replica that is to end lets requests finish.
drainSeconds: 60
# How long it then has to write its sandboxes' memory to the volume.
parkSeconds: 540

# Policy files, by the names of their templates.
templates:
  base: |
    memory = "1G"

# The name of a Secret whose entry `key` is the operator's API key. Without one, the chart makes a key.
apiKeySecret: ""
# The name of a Secret whose entry `keys.toml` has more keys, each with its own sandboxes and quota.
keysSecret: ""
# The name of a Secret of the type kubernetes.io/tls, for *.DOMAIN. It needs `domain`.
tlsSecret: ""
# What follows `PORT-ID.` in the host names of sandboxes, with :PORT unless that is 443.
domain: ""

# All replicas mount one volume, so it must be ReadWriteMany, and its file locks must hold across nodes.
storage:
  existingClaim: ""
  storageClassName: ""
  size: 100Gi

service:
  type: ClusterIP
  port: 3000
  annotations: {}

# The sandboxes of a replica share these with it.
resources:
  requests: {cpu: "1", memory: 4Gi}
  limits: {memory: 4Gi}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Percentages of the requests. Zero leaves that measure out.
  cpu: 70
  memory: 60
  # A target for the metric ravelin_load, such as 700m. It needs an adapter for custom metrics.
  load: ""

extraArgs: []
env: []
podAnnotations: {}
nodeSelector:
  kubernetes.io/arch: amd64
tolerations: []
affinity: {}
