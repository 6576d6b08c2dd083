apiVersion: v1
kind: Namespace
metadata:
  name: baton
  labels:
    pod-security.kubernetes.io/enforce: restricted
