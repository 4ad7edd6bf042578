"""Using the console over plain HTTP."""

import re


async def form_token(web):
    return re.search(r'name="form_token" value="(\w+)"', (await web.get("/console/changes")).text)[1]


async def submit(web, path, headers=None, **fields):
    return await web.post(path, data={"form_token": await form_token(web), **fields}, headers=headers)
