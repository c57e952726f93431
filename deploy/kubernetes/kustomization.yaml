# Stockade with the kubernetes driver. docs/kubernetes-driver.md lists the three Secrets that it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - sandboxes
  - web.yaml
  - worker.yaml
  - node.yaml
images:
  # Built from deploy/Dockerfile.
  - {name: stockade, newName: registry.example.com/stockade/stockade, newTag: 0.1.0}
configMapGenerator:
  - name: settings
    namespace: stockade
    literals:
      - STOCKADE_PUBLIC_URL=https://stockade.example.com
      # For previews. The ingress must send its wildcard to web too.
      # - STOCKADE_PREVIEW_DOMAIN=previews.example.net
      - STOCKADE_KUBERNETES_REPOSITORY=registry.example.com/stockade/sandboxes
      - STOCKADE_KUBERNETES_RUNTIME_CLASS=gvisor
      # Imported at the node's first start. It needs glibc, and Python 3.11 or later.
      - DEFAULT_IMAGE=docker://registry.example.com/library/python:3.12
      - STOCKADE_RUNTIMES=kubernetes
      - STOCKADE_NODE_URL=tls://node.stockade.svc:7443
      - STOCKADE_CLIENT_CERTS=/keys
      - STOCKADE_SECRET_KEY_FILE=/keys/secret.key
      - STOCKADE_KEY_FILE=/keys/credentials.key
      - STOCKADE_LOG_FORMAT=json
      - STOCKADE_LOG_LEVEL=info
