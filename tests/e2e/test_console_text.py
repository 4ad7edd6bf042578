"""How text and tables are laid out, in headless Chromium."""

import re

from tests.e2e.test_console import page  # noqa: F401
from tests.gateway.console.conftest import visitor  # noqa: F401
from tests.support.busy_day import ARABIC_RUN, make_calls, start_with_a_change
from tests.support.console import walk
from tests.support.gateway import KEYS

# Cells that are hidden, or that lie past the edge of their card or of the window.
LOST_CELLS = """() => [...document.querySelectorAll("th, td")].filter(cell => {
  const box = cell.getBoundingClientRect(), card = (cell.closest(".card") ?? document.body).getBoundingClientRect();
  return cell.textContent.trim() && (!box.width || box.right > Math.min(card.right, innerWidth) + 1);
}).map(cell => cell.textContent.trim())"""
# How far from the left each of the words is drawn.
PLACES = """(element, words) => words.map(word => {
  const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
  while (texts.nextNode() && !texts.currentNode.data.includes(word));
  const start = texts.currentNode.data.indexOf(word);
  range.setStart(texts.currentNode, start);
  range.setEnd(texts.currentNode, start + word.length);
  return range.getBoundingClientRect().left;
})"""


async def test_pages_fit_800_px_keep_values_in_order_and_mark_changed_words(start, api, page, visitor, tmp_path):  # noqa: F811
    gateway, _ = await start_with_a_change(start, tmp_path / "listing.json")
    await make_calls(api, gateway)
    await page.goto(f"{gateway.url}/console")
    await page.get_by_label("Operator key").fill(KEYS["admin"])
    await page.keyboard.press("Enter")
    await page.get_by_role("link", name="Kill switch").wait_for()

    await page.set_viewport_size({"width": 800, "height": 700})
    one_of_each = {
        address.partition("?")[0]: address for address in reversed(await walk(await visitor(gateway, "admin")))
    }
    for address in one_of_each.values():
        await page.goto(gateway.url + address)
        assert await page.evaluate(LOST_CELLS) == [], address
        assert await page.evaluate("document.documentElement.scrollWidth") <= 800, address
        shown = await page.locator("body").inner_text()
        assert not re.search(r"(?<![\w.,:-])1 (calls|steps|runs|tools|attempts|times|events|records)\b", shown), address
        assert not re.search(r"\\u(3000|200d)|bdi>", shown + await page.title()), address

    await page.set_viewport_size({"width": 1400, "height": 700})
    await page.goto(f"{gateway.url}/console/calls?tool=pay")
    row = page.get_by_role("row").filter(has_text=ARABIC_RUN)
    in_a_list = await row.evaluate(PLACES, ["to:", "علي", "محمد", "amount", "120"])
    assert in_a_list == sorted(in_a_list)
    first_word, second_word = await row.evaluate(PLACES, ARABIC_RUN.split())
    assert first_word > second_word

    await page.goto(f"{gateway.url}/console/changes")
    assert "Parameter path" in " ".join((await page.locator(".difference h3").inner_text()).split())
    assert [await page.locator(tag).all_inner_texts() for tag in ("del", "ins")] == [["file"], ["private key"]]
    await page.get_by_role("link", name="Open the whole definition").click()
    assert '"lines"' in await page.locator("#offered").inner_text()
