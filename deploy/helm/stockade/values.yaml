# docs/kubernetes.md explains these.

# Such as https://stockade.example.com
publicUrl: ""

# Built from deploy/Dockerfile.
image:
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The names of Secrets that you create.
secrets:
  # STOCKADE_DATABASE_URL, STOCKADE_REDIS_URL, STOCKADE_STORAGE_URL, and any other secret setting.
  # Only web and workers get it.
  urls: urls
  # The two folders that `stockade keys` writes.
  consoleKeys: console-keys
  nodeKeys: node-keys

# The nodes' certificate names RELEASE-nodes.NAMESPACE.svc. and then this.
clusterDomain: cluster.local

# Variables for every Pod. Changing one restarts the nodes too, so prefer each part's own `settings`.
settings:
  STOCKADE_LOG_FORMAT: json
  STOCKADE_LOG_LEVEL: info

# Each of the three parts also takes: settings, nodeSelector, tolerations, priorityClassName,
# serviceAccountName, podAnnotations, extraVolumes, extraVolumeMounts and egress.
web:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 2Gi}
  # NetworkPolicy peers that may reach web, such as your ingress controller. Empty means any.
  from: []

worker:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 2Gi}

node:
  # Not used with the autoscaler.
  replicas: 2
  # For the node and all its sandboxes together. Its capacity follows from the limits.
  resources:
    requests: {cpu: 3}
    limits: {memory: 12Gi}
  onePerMachine: true
  # How long a stopping Pod may take to put its sessions in the bucket.
  drainSeconds: 600
  # How long a new one may take to start, which can include making the default image.
  startSeconds: 1200
  # An image for each new node to import as `default`, such as docker://registry.example.com/python@sha256:...
  # Without one, the first nodes build it from a Debian mirror, and later ones fetch it from the bucket.
  defaultImage: ""
  storage:
    # A class that gives ext4 or XFS on a block device. Empty means the cluster's default.
    className: ""
    size: 200Gi
    # Delete also erases whatever a drain that timed out has left on the disk.
    whenScaled: Retain

# It needs an adapter that serves stockade_nodes_wanted as an external metric.
autoscaler:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # How full to keep the nodes.
  targetPercent: 80
  metric: stockade_nodes_wanted
  # Labels that select this installation's series.
  selector: {}
  scaleDownSeconds: 600

networkPolicies: true
