# The workers share one Hugging Face cache, so the model is downloaded once. It has room for two versions.
# Name a storageClassName that offers ReadWriteMany, unless your default does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: baton-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1500Gi}
