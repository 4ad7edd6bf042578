"""The manifests, and their settings in a folder that is read-only and is updated as a ConfigMap's is."""

import asyncio
import os
import subprocess

import pytest
import yaml

from callgate_gateway.config.deployment import load_deployment
from tests.support.commands import CALLGATE, environment
from tests.support.gateway import KEYS, write_deployment
from tests.support.needs import ROOT, module, program
from tests.support.server_process import server_process
from tests.support.waiting import until

FILES = sorted((ROOT / "examples/kubernetes").glob("*.yaml"))
MANIFESTS = [manifest for path in FILES for manifest in yaml.safe_load_all(path.read_text())]
BY_KIND = {manifest["kind"]: manifest for manifest in MANIFESTS}
POD = BY_KIND["StatefulSet"]["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]


@pytest.fixture
def bound_by_modes():
    """The command, without the right of root to write anywhere."""
    dropped = [f"--{kind}=-dac_override" for kind in ("bounding-set", "inh-caps")]
    return [program("setpriv"), *dropped, *CALLGATE] if os.geteuid() == 0 else CALLGATE


def project(mount, version, data):
    """As the kubelet does: the files go in a new hidden folder, and one link is swapped."""
    mount.mkdir(exist_ok=True)
    mount.chmod(0o755)
    for item in POD["volumes"][0]["configMap"]["items"]:
        (path := mount / version / item["path"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(data[item["key"]])
        if not (top := mount / item["path"].partition("/")[0]).is_symlink():
            top.symlink_to(f"..data/{top.name}")
    (mount / "..data_tmp").symlink_to(version)
    (mount / "..data_tmp").rename(mount / "..data")
    for path in (mount, mount / version, *(mount / version).rglob("*")):
        path.chmod(0o555)
    return mount / "callgate.yaml"


def test_the_manifests_match_kubernetes_schemas():
    validator = module("kubernetes_validate.utils")
    for manifest in MANIFESTS:
        validator.validate(manifest, "1.33", strict=True)
    with pytest.raises(validator.ValidationError):
        validator.validate({**BY_KIND["PodDisruptionBudget"], "spec": {"maxUnavailabel": 1}}, "1.33", strict=True)


def test_a_secret_that_was_not_filled_in_is_refused(tmp_path):
    config = project(tmp_path / "mount", "..1", BY_KIND["ConfigMap"]["data"])
    problems = load_deployment(config, {**BY_KIND["Secret"]["stringData"], "SALES_URL": "http://sales"}).problems
    assert [problem for problem in problems if not problem.warning]


async def test_the_settings_serve_from_a_read_only_folder_and_reload(
    tmp_path, api, own_redis, postgres, bound_by_modes
):
    data, [volume] = dict(BY_KIND["ConfigMap"]["data"]), [m for m in CONTAINER["volumeMounts"] if m["name"] == "state"]
    data["callgate.yaml"] = data["callgate.yaml"].replace(volume["mountPath"], str(tmp_path / "volume"))
    config = project(tmp_path / "mount", "..1", data)
    env = {"ANALYST_KEY": KEYS["alice"], "ADMIN_KEY": KEYS["admin"], "REDIS_URL": own_redis.url}
    env["DATABASE_URL"] = postgres.url(postgres.new_database())
    assert env.keys() == BY_KIND["Secret"]["stringData"].keys()
    env |= {variable["name"]: api.url for variable in CONTAINER["env"]}
    settings = load_deployment(config, env).settings
    drain = settings.linger_seconds + 2 * settings.upstreams["sales"].timeout + 30
    assert POD["terminationGracePeriodSeconds"] >= drain

    async with server_process(config, "--listen", "127.0.0.1:0", command=bound_by_modes, env=env) as server:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            await until(lambda probe=probe: answers(server, CONTAINER[probe]["httpGet"]["path"]))
        assert await server.outcome("get_order", {"id": "7"}) == "success"
        project(config.parent, "..2", data | {"policy.yaml": "rules: []"})

        async def is_revoked():
            return "get_order" not in await server.tool_names()

        await until(is_revoked)
        command = [*bound_by_modes, "backup", str(tmp_path / "backup"), "-c", str(config)]
        ran = await asyncio.to_thread(subprocess.run, command, env=environment(), capture_output=True, text=True)
    assert "Not included: Redis" in ran.stdout and "Not included: PostgreSQL" in ran.stdout, ran.stderr
    assert sorted(os.listdir(config.parent)) == ["..1", "..2", "..data", "callgate.yaml", "policies", "tools"]


async def answers(server, path):
    return (await server.http.get(path)).status_code == 200


def test_a_read_only_folder_with_no_state_dir_gets_an_error_that_names_it(tmp_path, bound_by_modes):
    config = write_deployment(tmp_path / "mount", rules=[])
    config.parent.chmod(0o555)
    command = [*bound_by_modes, "serve", "-c", config]
    ran = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert ran.returncode == 1 and ".callgate cannot be written. Set state_dir" in ran.stderr
