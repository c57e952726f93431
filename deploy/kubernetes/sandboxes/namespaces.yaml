apiVersion: v1
kind: Namespace
metadata:
  name: stockade
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# Keep nothing else here, and no Secret but one for pulling images: whoever may make Pods can read them.
apiVersion: v1
kind: Namespace
metadata:
  name: stockade-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
