"""The manifests against Kubernetes' schemas, and against what the image and the server really do."""

import importlib.util

import pytest
from prometheus_client.parser import text_string_to_metric_families

from service.settings import ServerSettings
from tests.deploy.files import declared_flags, document, documents, final_stage, image_variables, serve_flags
from tests.doubles.machines import require
from tests.service.doubles import times

RESOURCES = [
    resource
    for name in document("kubernetes/kustomization.yaml")["resources"]
    for resource in documents(f"kubernetes/{name}")
]
OF_KIND = {resource["kind"]: resource for resource in RESOURCES}
DEPLOYMENT = OF_KIND["Deployment"]["spec"]
RUNTIME = document("kserve/serving-runtime.yaml")["spec"]
PODS = {
    "deployment": DEPLOYMENT["template"]["spec"],
    "kserve": {field: RUNTIME[field] for field in ("containers", "volumes")},
}
KSERVE_POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kserve"}, "spec": PODS["kserve"]}
DEFAULT_GRACE_S = 30
each_pod = pytest.mark.parametrize("pod", PODS.values(), ids=list(PODS))


def flags_of(container):
    return serve_flags(image_variables("x86") | {each["name"]: each["value"] for each in container["env"]})


def probe_span_s(probe):
    return probe["periodSeconds"] * probe["failureThreshold"]


@pytest.mark.parametrize("resource", [*RESOURCES, KSERVE_POD], ids=lambda resource: resource["kind"])
def test_it_fits_the_schema_of_kubernetes(resource):
    require(importlib.util.find_spec("kubernetes_validate"), "needs: pip install kubernetes-validate")
    from kubernetes_validate import ValidationError, validate

    validate(resource, "1.34", strict=True)
    with pytest.raises(ValidationError):
        validate(resource | {"spec": resource["spec"] | {"misspelt": 1}}, "1.34", strict=True)


@each_pod
def test_the_probes_reach_the_server_with_no_key(pod, serve, tmp_path):
    client, _ = serve({"m": times(tmp_path / "m", 2)}, api_key="k")
    (container,) = pod["containers"]
    port = container["ports"][0]
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]

    assert port["containerPort"] == flags_of(container)["port"]
    assert all(probe["port"] in (port["containerPort"], port.get("name")) for probe in probes)
    assert [client.get(probe["path"]).status_code for probe in probes] == [200, 200, 200]
    client.server_context.stopping.set()
    assert [client.get(probe["path"]).status_code for probe in probes] == [503, 503, 200]


@each_pod
def test_there_is_time_for_the_longest_build_and_for_a_stop(pod):
    (container,) = pod["containers"]
    flags = flags_of(container)
    build_limit_s = 60 * next(flag.default for flag in declared_flags("engine") if "--timeout" in flag.opts)
    assert build_limit_s < probe_span_s(container["startupProbe"]) < DEPLOYMENT["progressDeadlineSeconds"]
    assert probe_span_s(container["readinessProbe"]) < flags["stop_delay"]
    grace_s = pod.get("terminationGracePeriodSeconds", DEFAULT_GRACE_S)
    assert flags["stop_delay"] + flags["drain_timeout"] < grace_s


@each_pod
def test_a_pod_has_a_gpu_and_can_write_where_a_build_does(pod):
    (container,) = pod["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    mounts = container["volumeMounts"]
    assert {mount["name"] for mount in mounts} == {volume["name"] for volume in pod["volumes"]}
    writable = {mount["mountPath"] for mount in mounts if not mount.get("readOnly")}
    assert writable == {final_stage("x86")["VOLUME"], "/tmp"}


def test_the_resources_name_each_other():
    labels, pod = DEPLOYMENT["template"]["metadata"]["labels"], PODS["deployment"]
    assert OF_KIND["Service"]["spec"]["selector"] == labels
    assert (
        OF_KIND["PodDisruptionBudget"]["spec"]["selector"]
        == DEPLOYMENT["selector"]
        == {"matchLabels": labels}
    )
    target = OF_KIND["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == OF_KIND["Deployment"]["metadata"]["name"]
    claims = [volume["persistentVolumeClaim"] for volume in pod["volumes"] if "emptyDir" not in volume]
    assert [claim["claimName"] for claim in claims] == [
        claim["metadata"]["name"] for claim in documents("kubernetes/storage.yaml")
    ]
    assert pod["enableServiceLinks"] is False  # They would set QUANTRT_PORT.
    model = document("kserve/inference-service.yaml")["spec"]["predictor"]["model"]
    assert model["modelFormat"]["name"] in [each["name"] for each in RUNTIME["supportedModelFormats"]]


def test_the_autoscaler_reads_a_gauge_that_an_idle_server_has_and_acts_before_429(serve, tmp_path):
    client, _ = serve({"m": times(tmp_path / "m", 2)})
    families = text_string_to_metric_families(client.get("/metrics").text)
    gauges = [family.name for family in families if family.type == "gauge" and family.samples]
    (metric,) = (each["pods"] for each in OF_KIND["HorizontalPodAutoscaler"]["spec"]["metrics"])
    (rule,) = document("kubernetes/prometheus-adapter.values.yaml")["rules"]["custom"]

    assert metric["metric"]["name"] in gauges
    assert rule["seriesQuery"].partition("{")[0] == metric["metric"]["name"]
    assert int(metric["target"]["averageValue"]) < ServerSettings.max_queue
