apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all
  namespace: stockade-sandboxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# The control Pod runs Stockade's probe alone. By reaching the node, it shows that the canary could have.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: control
  namespace: stockade-sandboxes
spec:
  podSelector:
    matchLabels:
      stockade/role: control
  policyTypes: [Egress]
  egress:
    - ports:
        - {protocol: TCP, port: 7444}
