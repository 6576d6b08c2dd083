# Ray's autoscaler adds a pod when a pipeline waits for room, and removes one that has had no stage for a minute.
- {op: add, path: /spec/enableInTreeAutoscaling, value: true}
- op: add
  path: /spec/autoscalerOptions
  value:
    idleTimeoutSeconds: 60
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
# It runs beside the head, and edits the RayCluster with an account that the operator makes.
- {op: replace, path: /spec/headGroupSpec/template/spec/automountServiceAccountToken, value: true}
- {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 1}
- {op: replace, path: /spec/workerGroupSpecs/1/minReplicas, value: 1}
# Or each `kubectl apply` would undo its work.
- {op: remove, path: /spec/workerGroupSpecs/0/replicas}
- {op: remove, path: /spec/workerGroupSpecs/1/replicas}
