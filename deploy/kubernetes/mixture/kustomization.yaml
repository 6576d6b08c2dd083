apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton

resources:
  - ../base
  - models.yaml

configMapGenerator:
  - name: baton-config
    behavior: replace
    files: [baton.yaml]

patches:
  - path: workers.yaml
    target: {kind: RayCluster, name: baton}
  - path: router.yaml
    target: {kind: Deployment, name: baton-router}
