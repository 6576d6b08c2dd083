# Losing the router or the Ray head ends every stream, so a node drain waits until you delete that pod yourself.
# Workers have no budget: Baton replaces their pipelines and continues the streams.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton
spec:
  minAvailable: 2
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/part-of: baton}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [router, head]}
