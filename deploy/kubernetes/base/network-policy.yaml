# Stages listen on ephemeral ports and torch.distributed has no authentication, so only Baton's pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-internal
spec:
  podSelector: &baton
    matchLabels: {app.kubernetes.io/part-of: baton}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: *baton}]
  egress:
    - to: [{podSelector: *baton}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    # The model hub. Link-local addresses, where clouds serve their credentials, stay shut.
    - to: [{ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}}]
      ports: [{port: 443, protocol: TCP}]
---
# Admit a namespace with: kubectl label namespace NAME baton-client=true
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-clients
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: baton, app.kubernetes.io/component: router}
  policyTypes: [Ingress]
  ingress:
    - from: [{namespaceSelector: {matchLabels: {baton-client: "true"}}}]
      ports: [{port: http, protocol: TCP}]
