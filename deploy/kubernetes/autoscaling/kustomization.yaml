apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton

resources:
  - ../base
  - network-policy.yaml

configMapGenerator:
  - name: baton-config
    behavior: replace
    files: [baton.yaml]

patches:
  - path: ray-cluster.yaml
    target: {kind: RayCluster, name: baton}
