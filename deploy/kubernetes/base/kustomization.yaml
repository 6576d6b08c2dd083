apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton

resources:
  - namespace.yaml
  - ray-cluster.yaml
  - router.yaml
  - disruption-budget.yaml
  - network-policy.yaml

# Point this at the image that you built from ../Dockerfile.
images:
  - name: baton
    newName: registry.example.com/baton
    newTag: 0.3.0

# The name carries a hash of the file, so a change of config replaces the routers, one at a time.
configMapGenerator:
  - name: baton-config
    files: [baton.yaml]
