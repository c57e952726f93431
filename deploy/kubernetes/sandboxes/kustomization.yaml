# All that the kubernetes driver needs, wherever the node runs. See docs/kubernetes-driver.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespaces.yaml
  - network.yaml
  - rbac.yaml
