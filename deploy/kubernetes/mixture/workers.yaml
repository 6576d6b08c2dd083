# Each pod takes a whole host, and holds one stage. The nodes need NVIDIA's driver 580 or later.
- {op: test, path: /spec/workerGroupSpecs/0/groupName, value: prefill}
- {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 2}
- {op: replace, path: /spec/workerGroupSpecs/0/rayStartParams/resources, value: '"{\"baton_prefill\": 8}"'}
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "48", memory: 256Gi, ephemeral-storage: 40Gi}
    limits: {cpu: "48", memory: 256Gi, nvidia.com/gpu: "8"}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/volumes/-
  value: {name: models, persistentVolumeClaim: {claimName: baton-models}}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
  value: {name: models, mountPath: /models}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: {name: HF_HUB_CACHE, value: /models}

- {op: test, path: /spec/workerGroupSpecs/1/groupName, value: decode}
- {op: replace, path: /spec/workerGroupSpecs/1/replicas, value: 2}
- {op: replace, path: /spec/workerGroupSpecs/1/rayStartParams/resources, value: '"{\"baton_decode\": 8}"'}
- op: replace
  path: /spec/workerGroupSpecs/1/template/spec/containers/0/resources
  value:
    requests: {cpu: "48", memory: 256Gi, ephemeral-storage: 40Gi}
    limits: {cpu: "48", memory: 256Gi, nvidia.com/gpu: "8"}
- op: add
  path: /spec/workerGroupSpecs/1/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
- op: add
  path: /spec/workerGroupSpecs/1/template/spec/volumes/-
  value: {name: models, persistentVolumeClaim: {claimName: baton-models}}
- op: add
  path: /spec/workerGroupSpecs/1/template/spec/containers/0/volumeMounts/-
  value: {name: models, mountPath: /models}
- op: add
  path: /spec/workerGroupSpecs/1/template/spec/containers/0/env/-
  value: {name: HF_HUB_CACHE, value: /models}
