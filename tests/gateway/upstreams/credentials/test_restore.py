"""Upstream tokens in a backup."""

import shutil


async def test_tokens_come_back_with_their_key_and_both_commands_say_so(serve, sign_in, callgate):
    running = await serve("authorization_code")
    await sign_in(running, "alice")
    key = running.state_folder / "token.key"
    kept = key.read_bytes()
    assert f"Not included: {key}" in (await callgate("backup", "saved", "-c", running.config)).out
    await running.stop()
    shutil.rmtree(running.state_folder)
    assert f"Put {key} back" in (await callgate("restore", "saved", "-c", running.config)).out
    key.write_bytes(kept)
    await running.start()
    assert await running.outcome("read") == "success"
