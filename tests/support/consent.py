"""Following an agent's sign-in link as its person would, with no browser."""

import re

from tests.support.authorization_server import web_client
from tests.support.gateway import KEYS


def link_in(error):
    return re.search(r"https?://\S+/console/connect/\w+", error["message"])[0]


async def begin(browser, link, who):
    """The issuer's URL, to which the browser is sent."""
    answer = await browser.post(link, data={"key": KEYS.get(who, who)})
    assert answer.status_code == 303, answer.text
    return answer.headers["location"]


async def connect(issuer, error, who, account):
    """`who` is an agent's name, key or token, and `account` is who they are at the issuer."""
    async with web_client() as browser:
        callback = await issuer.approve(await begin(browser, link_in(error), who), account)
        answer = await browser.get(callback, follow_redirects=True)
        assert answer.status_code == 200, answer.text
