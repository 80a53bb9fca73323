"""What the schemas cannot see: whether the parts in deploy/ fit each other. test_operation.py has the rest."""

import json
import re

import kubernetes_validate
import pytest
import yaml

from agspec_adapters.vllm import metrics
from harness import ROOT

MANIFEST = (ROOT / "deploy/kubernetes.yaml").read_text()
ROUTER = (ROOT / "deploy/haproxy.cfg").read_text()
REPLICAS, NAMES, *_ = yaml.safe_load_all(MANIFEST)
POD = REPLICAS["spec"]["template"]
(SIDECAR,), (VLLM,) = POD["spec"]["initContainers"], POD["spec"]["containers"]


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


@pytest.mark.parametrize("has_grpc", [True, False])
def test_the_manifest_is_whole_with_and_without_grpc(has_grpc):
    text = MANIFEST if has_grpc else re.sub(r".*# gRPC\n", "", MANIFEST)
    replicas, _, router, _ = documents = list(yaml.safe_load_all(text))
    for document in documents:
        kubernetes_validate.validate(document, "1.32", strict=True)
    for spec in (replicas["spec"], router["spec"]):
        pod, claims = spec["template"]["spec"], spec.get("volumeClaimTemplates", [])
        containers = pod["containers"] + pod.get("initContainers", [])
        mounted = {mount["name"] for each in containers for mount in each["volumeMounts"]}
        assert mounted == {each["name"] for each in pod["volumes"] + [claim["metadata"] for claim in claims]}
    (haproxy,) = router["spec"]["template"]["spec"]["containers"]
    config = ROUTER if has_grpc else ROUTER.partition(".if defined(EVENTS_BIND)")[0]
    assert set(re.findall(r"\$\{(\w+)\}", config)) == variables(haproxy).keys() - {"NAMESPACE"}
    assert f"monitor-uri {haproxy['readinessProbe']['httpGet']['path']}\n" in config
    assert bool(re.search("7000|/etc/agspec", text)) == has_grpc


def test_kubernetes_gives_up_on_a_slow_replica_no_sooner_than_the_router():
    check_s = int(re.search(r"timeout check (\d+)s", ROUTER)[1])
    probes = [value for each in (SIDECAR, VLLM) for key, value in each.items() if key.endswith("Probe")]
    assert min(probe.get("timeoutSeconds", 1) for probe in probes) >= check_s
    assert NAMES["spec"]["publishNotReadyAddresses"]


def test_the_model_is_cached_on_a_volume_that_outlives_the_pod():
    (claim,) = REPLICAS["spec"]["volumeClaimTemplates"]
    (mount,) = (each for each in VLLM["volumeMounts"] if each["name"] == claim["metadata"]["name"])
    assert all(variables(VLLM)[name].startswith(mount["mountPath"] + "/") for name in ("HF_HOME", "VLLM_CACHE_ROOT"))


def test_both_the_sidecar_and_vllm_are_scraped():
    scraped = {int(each["metadata"]["annotations"]["prometheus.io/port"]) for each in (POD, NAMES)}
    assert scraped == {int(variables(SIDECAR)["AGSPEC_METRICS"].split(":")[1]), VLLM["ports"][0]["containerPort"]}


def test_the_dashboard_shows_just_the_metrics_that_the_plugin_has():
    queries = str([panel["targets"] for panel in json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]])
    exported = {f"{family.name}_total" for family in metrics._Totals().collect()}
    assert set(re.findall(r"agspec_plugin_\w+", queries)) == exported
