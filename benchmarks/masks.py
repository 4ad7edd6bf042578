"""What masking costs: `python -m benchmarks.masks`. Processor time, the best of three runs, on made-up results."""

import asyncio
import gc
import json
import random
import time
from collections.abc import Callable

from stdnum import luhn

from callgate_gateway.core.offload import offload
from callgate_gateway.core.result import HttpReply, Result
from callgate_gateway.masking.masker import Masker, Unexaminable
from callgate_gateway.masking.results import mask_result
from callgate_gateway.policy.files import Mask

MB = 1_000_000
USUAL = Mask(id="usual", fields=("salary", "ssn"), kinds=("email", "card", "iban"), patterns=(r"EMP-\d{6}",))
PHONE = Mask(id="phone", kinds=("phone",))
WORDS = ["the", "order", "was", "sent", "to", "our", "depot", "on", "Monday,", "and", "12", "arrived", "late."]
chance = random.Random(1)


def card() -> str:
    digits = f"4{chance.randrange(10**14):014}"
    return digits + luhn.calc_check_digit(digits)


def sentence(n: int) -> str:
    values = [f"user{n}@example.com", card(), "DE89 3704 0044 0532 0130 00", "+44 20 7946 0958", f"EMP-{n:06}"]
    return f"{' '.join(chance.choices(WORDS, k=80))} {values[n % 5]}.\n"


def record(n: int) -> str:
    name = " ".join(chance.choices(WORDS, k=3))
    return json.dumps({"id": n, "name": name, "email": f"user{n}@example.com", "salary": n, "team": "sales"}) + ","


def figures(n: int) -> str:
    return f"{1_700_000_000_000 + n},{chance.randrange(10**16)},{chance.random() * 1000:.2f},2027-01-{n % 28 + 1:02}\n"


SHAPES: dict[str, Callable[[int], str]] = {
    "prose, a value every 400 bytes": sentence,
    "JSON records, two values in each": record,
    "a table of long numbers": figures,
    "hostile: one word": lambda _: "a" * 100,
    "hostile: a@a@a@": lambda _: "a@" * 50,
    "hostile: only addresses": lambda _: "a@b.cc " * 10,
    "hostile: groups of four digits": lambda _: "4111 " * 20,
}


def result_of(piece: Callable[[int], str], size: int) -> Result:
    text = "".join(map(piece, range(size // len(piece(5000)))))
    if piece is record:
        return Result.of(HttpReply(200, "application/json", f"[{text[:-1]}]".encode()))
    return Result.of(HttpReply(200, "text/plain", text.encode()))


def milliseconds(mask: Mask, result: Result, repeats: int = 1) -> float:
    """For each MB."""
    began = time.process_time()
    for _ in range(repeats):
        mask_result(Masker([mask]), result)
    return (time.process_time() - began) * 1000 * MB / len(result.data) / repeats


async def longest_stall(result: Result) -> float:
    """How long the event loop goes without a turn, in milliseconds, while a thread masks."""
    work = asyncio.ensure_future(offload(len(result.data), lambda: mask_result(Masker([USUAL]), result)))
    longest = 0.0
    while not work.done():
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - began)
    return longest * 1000


def main() -> None:
    gc.freeze()  # As the server does.
    gc.set_threshold(20_000)
    print("| Result | 1 MB, ms | 10 MB, times that | Longest stall, ms | `phone`, 1 MB, ms |\n|---|---|---|---|---|")
    for name, piece in SHAPES.items():
        small, large = result_of(piece, MB), result_of(piece, 10 * MB)
        # In turn and for equally long, so that a busy machine slows both alike.
        runs = [(milliseconds(USUAL, small, 10), 10 * milliseconds(USUAL, large)) for _ in range(3)]
        one, ten = map(min, zip(*runs, strict=True))
        try:
            phone = f"{milliseconds(PHONE, small):.0f}"
        except Unexaminable:
            phone = "withheld"
        print(
            f"| {name} | {one:.0f} | {ten / one:.1f} | {asyncio.run(longest_stall(large)):.0f} | {phone} |", flush=True
        )


if __name__ == "__main__":
    main()
