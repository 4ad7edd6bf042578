"""The catalogues benchmark lists and calls every tool. Nothing here is timed."""

import sys

from benchmarks.catalogues.sources import generated
from benchmarks.catalogues.trial import run_trial
from benchmarks.speed.stage import open_stage
from tests.support.needs import missing


async def test_a_small_catalogue_is_listed_in_every_form_and_each_tool_is_called(tmp_path):
    if sys.platform != "linux":
        missing("the catalogues benchmark needs Linux")
    async with open_stage(tmp_path) as stage:
        trial = await run_trial(stage, generated("imported", 7, tmp_path), tmp_path / "gateway", settle=False)
    assert (trial.tools, trial.outcomes) == (7, {"success": 7})
    assert list(trial.lists) == ["original", "openai", "openai-strict", "anthropic", "gemini", "MCP"]
    assert trial.peak_mib >= trial.start_mib > 0
