# The node's rights. Web and workers have none.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: node
  namespace: stockade
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stockade-node
  namespace: stockade-sandboxes
rules:
  # `patch` takes the finalizer off a Pod that has stopped.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, patch, delete]
  # A websocket begins as a GET, and from Kubernetes 1.35 needs `create` too.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get, delete]
  # Why a Pod does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # It checks them, and cannot change them.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stockade-node
  namespace: stockade-sandboxes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stockade-node}
subjects:
  - {kind: ServiceAccount, name: node, namespace: stockade}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stockade-node
rules:
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stockade-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stockade-node}
subjects:
  - {kind: ServiceAccount, name: node, namespace: stockade}
