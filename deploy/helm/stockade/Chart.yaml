apiVersion: v2
name: stockade
description: Gives each AI agent session a sandbox, on a pool of gVisor nodes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
