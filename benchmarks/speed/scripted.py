"""Generate, score and store on a scripted server, against other tools and against the ceiling."""

import statistics
import sys
from collections.abc import Iterator

from instant_server import SLOWER, instant_server

from speed.peers.work import GROUP_SIZE
from speed.rows import Row, medians
from speed.sides import is_installed, run_side

PEERS = {
    "curator": "Bespoke Curator 0.1.31",
    "distilabel": "distilabel 1.5.3",
    "atropos": "Atropos 0.4.0",
}
BARE = {"openai": "the `openai` client", "aiohttp": "aiohttp"}
LATENCY_S, IN_FLIGHT, SLOW_SHARE = 0.5, 256, 1 / 50
SECONDS = {"rollmill": 8} | dict.fromkeys(PEERS, 7) | dict.fromkeys(BARE, 2)
UNIT = "rollouts/s"

# On a server that answers at once: requests in flight, and the rate that sizes the first turn.
AT_ONCE = {
    "rollmill": (64, 10_000),
    "curator": (64, 2500),
    "distilabel": (128, 2000),
    "atropos": (8, 3000),
    "openai": (8, 2500),
    "aiohttp": (64, 20_000),
}


def measure(repeats: int) -> Iterator[Row]:
    peers = [peer for peer in PEERS if is_installed(peer)]
    missing = ""
    if absent := [name for peer, name in PEERS.items() if peer not in peers]:
        missing = f" Missing: {', '.join(absent)}; run scripts/install-peers."
        print(missing.strip(), file=sys.stderr)
    yield at_once(peers, missing, repeats)
    yield with_latency(peers, missing, repeats)
    yield with_slow_replies(repeats)


def at_once(peers: list[str], missing: str, repeats: int) -> Row:
    with instant_server() as url:
        sides = {side: timed(side, url, *AT_ONCE[side]) for side in ("rollmill", *peers, *BARE)}
        rates = medians(sides, repeats)
    fastest = max(peers, key=rates.get, default="openai")
    note = f"{listed(rates, PEERS)}Storing nothing: {listed(rates, BARE)}".strip() + missing
    if "atropos" in peers:
        note += " Atropos is spared tokenizing, and runs many groups at once with no trainer's API."
    work, other = "Generate, score and store (scripted, no latency)", (PEERS | BARE)[fastest]
    target = None if missing else 4  # the missing peer may be the fastest
    return Row(work, rates["rollmill"], UNIT, other, rates[fastest], target, note=note)


def with_latency(peers: list[str], missing: str, repeats: int) -> Row:
    ceiling = IN_FLIGHT * GROUP_SIZE / LATENCY_S
    with instant_server("--latency", LATENCY_S) as url:
        sides = {"rollmill": timed("rollmill", url, IN_FLIGHT, ceiling)}
        sides |= {peer: timed(peer, url, IN_FLIGHT, ceiling / 2) for peer in peers}
        rates = medians(sides, repeats)
    work = f"The same with {LATENCY_S} s of latency, {IN_FLIGHT} requests in flight"
    note = (listed(rates, PEERS).strip() + missing).strip()
    return Row(work, rates["rollmill"], UNIT, "the ceiling", ceiling, 0.85, note=note)


def with_slow_replies(repeats: int) -> Row:
    slow_s = SLOWER * LATENCY_S
    ceiling = IN_FLIGHT * GROUP_SIZE / (SLOW_SHARE * slow_s + (1 - SLOW_SHARE) * LATENCY_S)
    groups = round(2.2 * slow_s * ceiling / GROUP_SIZE)
    with instant_server("--latency", LATENCY_S, "--slow-share", SLOW_SHARE) as url:
        timings = [run_side("rollmill", url, groups, IN_FLIGHT) for _ in range(repeats)]
    rate = statistics.median(steady_rate(timing.waits, slow_s) for timing in timings)
    note = (
        f"The steady state, by the server's timestamps: from {slow_s:g} s in, when slow replies "
        f"hold their share of the slots, until the last request is sent. The {slow_s:g} s wait for "
        "the last slow reply, and the sealing after it, are left out."
    )
    work = f"The same where one reply in {1 / SLOW_SHARE:.0f} takes {SLOWER} times as long"
    return Row(work, rate, UNIT, "the ceiling", ceiling, 0.85, note=note)


def steady_rate(waits: list[tuple[float, float]], settling_s: float) -> float:
    """Replies come in waves, so one that crosses the window's edge counts by its part inside."""
    start, end = waits[0][0] + settling_s, waits[-1][0]
    inside = (max(0, min(end, at + held) - max(start, at)) / held for at, held in waits)
    return GROUP_SIZE * sum(inside) / (end - start)


def timed(side: str, url: str, in_flight: int, rate: float):
    """Each turn is sized by the rate of the one before, in whole waves of requests."""

    def turn() -> float:
        nonlocal rate
        groups = in_flight * max(1, round(SECONDS[side] * rate / GROUP_SIZE / in_flight))
        rate = groups * GROUP_SIZE / run_side(side, url, groups, in_flight).seconds
        return rate

    return turn


def listed(rates: dict[str, float], names: dict[str, str]) -> str:
    figures = [f"{name} {rates[side]:,.0f}" for side, name in names.items() if side in rates]
    return f"{'; '.join(figures)}. " if figures else ""
