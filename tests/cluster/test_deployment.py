"""The files in deploy/, against a real API server and Compose's own parser."""

import json
import subprocess

import pytest

from tests import host_programs
from tests.cluster.cluster import NAMESPACE
from tests.stack import ROOT

pytestmark = [pytest.mark.soak, pytest.mark.timeout(400)]


def test_the_api_server_accepts_the_manifests_with_no_warning(cluster, beside_cluster):
    options = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=name")
    made = cluster.kubectl("apply", "--kustomize", ROOT / "deploy/kubernetes", *options).split()
    assert {"deployment.apps/web", "deployment.apps/worker", "statefulset.apps/node"} <= set(made)


def test_the_node_may_do_nothing_more_than_it_needs(cluster, beside_cluster):
    def rights(namespace):
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectRulesReview",
            "spec": {"namespace": namespace},
        }
        (path := cluster.folder / "review.json").write_text(json.dumps(review))
        status = json.loads(
            cluster.kubectl("create", "-f", path, "-o", "json", "--validate=false", user="node")
        )["status"]
        resources = {
            name: set(rule["verbs"]) for rule in status["resourceRules"] for name in rule["resources"]
        }
        return {name: verbs for name, verbs in resources.items() if not name.startswith("selfsubject")}

    assert rights("stockade") == rights("kube-system") == {"runtimeclasses": {"get"}}
    assert set(rights(NAMESPACE)) == {
        "pods",
        "pods/exec",
        "persistentvolumeclaims",
        "events",
        "networkpolicies",
        "runtimeclasses",
    }
    assert rights(NAMESPACE)["networkpolicies"] == {"list"}
    unrestricted = cluster.kubectl("run", "plain", "-n", NAMESPACE, "--image=any", user="node", check=False)
    assert 'violates PodSecurity "restricted' in unrestricted.stderr


def test_compose_accepts_its_file():
    settings = {
        "STOCKADE_PUBLIC_URL": "https://stockade.example.com",
        "STOCKADE_NODE_URL": "tls://node.example.com:7443",
        "STOCKADE_KEYS": "/etc/stockade/keys/console",
        "SERVICE_PASSWORD": "password",
    }
    command = [
        host_programs.find("docker-compose"),
        "-f",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format=json",
    ]
    services = json.loads(subprocess.check_output(command, env=settings))["services"]
    assert set(services) == {"web-1", "web-2", "worker", "postgres", "redis"}
    assert services["worker"]["environment"]["STOCKADE_REDIS_URL"] == "redis://:password@redis:6379/0"
