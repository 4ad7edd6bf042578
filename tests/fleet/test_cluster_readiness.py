"""/readyz on a Redis Cluster that has lost a node."""

from redis.crc import key_slot

from tests.support.gateway import tool
from tests.support.redis_servers import redis_cluster
from tests.support.waiting import until


async def test_a_node_that_is_away_shows_and_the_replica_stays_in_service(start, tmp_path):
    with redis_cluster(tmp_path / "cluster") as nodes:

        def node_of(scope):
            return nodes[key_slot(f"@{scope}".encode()) // 5462]

        for node in nodes:
            node.client.config_set("cluster-require-full-coverage", "no")
        lost = next(node for node in nodes if node not in (node_of(""), node_of("alice")))
        gateway = await start(tool("look", loop=False), store={"url": node_of("").url, "cluster": True})

        async def readiness(status):
            answer = await gateway.http.get("/readyz")
            return answer.json()["status"] == status and answer

        async def serves():
            return await gateway.outcome("look") == "success"

        await until(lambda: readiness("ready"))
        for lose, bring_back in ((lost.kill, lost.start), (lost.freeze, lost.thaw)):
            lose()
            answer = await until(lambda: readiness("degraded"))
            assert answer.status_code == 200 and "of 3 Redis Cluster nodes" in answer.json()["problems"][0]
            assert str(lost.port) not in answer.text
            await until(serves)
            await gateway.until_status(lambda status: any("Cluster nodes" in each for each in status["warnings"]))
            bring_back()
            await until(lambda: readiness("ready"))
        node_of("").kill()
        assert (await until(lambda: readiness("unavailable"))).status_code == 503
        await gateway.stop()
