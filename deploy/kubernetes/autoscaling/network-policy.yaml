# Ray's autoscaler must reach Kubernetes' API server, which often listens on 6443.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-autoscaler
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: baton, app.kubernetes.io/component: head}
  policyTypes: [Egress]
  egress:
    - to: [{ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}}]
      ports: [{port: 6443, protocol: TCP}]
