# A pod with `runtimeClassName: ravelin` runs on Ravelin, on a node that has the label below.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: ravelin
# The name under `runtimes` in containerd.toml.
handler: ravelin
# The pod's Sentry counts against the pod's memory limit, and against no container's.
overhead:
  podFixed:
    memory: 16Mi
scheduling:
  nodeSelector:
    ravelin: "true"
