import importlib.util
import subprocess
import sys
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from tests.deploy.files import DOCKER, document, final_stage, image_variables, serve_flags
from tests.doubles.machines import require

SERVICES = document("compose.yaml")["services"]


def test_it_fits_the_schema_of_the_compose_specification():
    require(importlib.util.find_spec("check_jsonschema"), "needs: pip install check-jsonschema")
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    done = subprocess.run([*command, DOCKER / "compose.yaml"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_server_has_its_bundles_its_volume_and_time_to_drain():
    server, flags = SERVICES["quantrt"], serve_flags(image_variables("jetpack6"))
    bundles, engines = server["volumes"]
    assert ([bundles["target"]], bundles["read_only"]) == (list(map(str, flags["paths"])), True)
    assert engines.split(":")[1] == final_stage("jetpack6")["VOLUME"]
    assert server["ports"][0].endswith(f":{flags['port']}")
    assert int(server["stop_grace_period"].removesuffix("s")) > flags["stop_delay"] + flags["drain_timeout"]


def test_the_monitoring_profile_leads_from_the_server_to_the_dashboard():
    mounts = [each.split(":") for name in ("prometheus", "grafana") for each in SERVICES[name]["volumes"]]
    files = {target: DOCKER / source for source, target, *_ in mounts if source.startswith(".")}
    assert all(path.is_file() for path in files.values())

    (job,) = document("monitoring/prometheus.yaml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"quantrt:{final_stage('jetpack6')['EXPOSE'].split()[0]}"]}]
    (key,) = SERVICES["prometheus"]["configs"]
    assert key["target"] == f"/etc/prometheus/{job['authorization']['credentials_file']}"
    (source,) = document("monitoring/grafana-source.yaml")["datasources"]
    assert urlsplit(source["url"]).hostname in SERVICES
    (provider,) = document("monitoring/grafana-dashboards.yaml")["providers"]
    home = SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert (files[home].name, str(PurePosixPath(home).parent)) == (
        "grafana.json",
        provider["options"]["path"],
    )
