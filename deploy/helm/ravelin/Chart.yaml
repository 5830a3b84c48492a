apiVersion: v2
name: ravelin
description: Sandboxes for E2B's SDK, from replicas of `ravelin serve` in ordinary pods
version: 0.1.0
appVersion: 0.1.0
# The pods' preStop hook is a `sleep` action.
kubeVersion: ">=1.30.0-0"
