"""The bus beside its peers: a few rows with their latencies, or with --cross every door, upstream and kind of work.

toolbus runs on its defaults: token, validation and audit. The peers run with none of those. Rounds are interleaved, and
a figure is toolbus with its slowest kind of client beside the best peer with its fastest.
"""

import argparse
import itertools
import sys
from contextlib import AsyncExitStack

import uvloop
from contenders import Setting, Work, configured, contenders, prepared
from load import MARKER, load
from mounted import SIZES

ROWS = {
    "5 servers of 10 tools": (Setting(servers=5), Work()),
    "100 callers": (Setting(), Work()),
    "a narrow role over 10,000 tools": (Setting(tools=10_000, narrow_role=True), Work()),
    "1 caller": (Setting(), Work(callers=1)),
    "100 kB, 4 callers": (Setting(), Work(callers=4, size=100_000)),
}
DOORS, UPSTREAMS = ("http", "sse", "stdio", "library"), ("stdio", "http", "in-process")
USES = ("tools/call", "resources/read", "prompts/get")
FEW, MANY = 10, 10_000
CROWD, CROWD_OF_LARGE = 1000, 16  # A thousand large messages at once are more than the machine's memory holds.


async def race(setting, works, options, without=()):
    """For each piece of work: our figures, the best peer's name, and its figures."""
    async with configured(setting) as (file, entry), AsyncExitStack() as all:
        starts = {name: start for name, start in contenders(setting, file, entry).items() if name not in without}
        running, results = {}, []
        for work in works:
            last_tool = b"echo%d" % (setting.tools - 1)
            expected, rounds = {"tools/list": last_tool, "search": b"echo"}.get(work.method, MARKER), {}
            for number, name in itertools.product(range(options.rounds + 1), starts):
                if any(each[-1].cut_short for each in rounds.get(name, [])):
                    continue
                if name not in running:
                    stack = await all.enter_async_context(AsyncExitStack())
                    running[name] = stack, await stack.enter_async_context(starts[name]())
                stack, eras = running[name]
                for request, so_far in zip(eras, rounds.setdefault(name, [[] for _ in eras]), strict=True):
                    patience = options.patience * (10 if name == "toolbus" else 1)
                    is_one_call = options.large and number == 0  # That is warm-up enough for a message this large.
                    callers, seconds = (1, 0) if is_one_call else (work.callers, options.seconds)
                    so_far.append(await load(request(work), callers, seconds, expected, patience))
                if setting.door != "library" and any(each[-1].cut_short for each in rounds[name]):
                    await running.pop(name)[0].aclose()  # What it has yet to answer must not slow the others.
            results.append(_compared(rounds, f"{setting} {work}"))
    return results


def _compared(rounds, what):
    def median(figures):
        measured = sorted(figures[1:] or figures, key=lambda each: each.rate)  # The first round warms up.
        return measured[len(measured) // 2]

    ours = rounds.pop("toolbus")
    if any(each.wrong or each.cut_short for era in ours for each in era):
        sys.exit(f"toolbus gave a wrong reply, or none: {what}")
    theirs = [(name, median(era)) for name, eras in rounds.items() for era in eras]
    return min(map(median, ours), key=lambda each: each.rate), *max(theirs, key=lambda pair: pair[1].rate)


def _rate(figures):
    return f"{figures.rate:,.{figures.rate < 100:d}f}"


def _ratio(ours, best):
    return f"{'>' * best.cut_short}{(ratio := ours.rate / best.rate):,.{ratio < 10:d}f}"


async def rows(options):
    print("| | toolbus, calls/s | mean, ms | p99, ms | Best peer | calls/s | mean, ms | p99, ms | Ratio |")
    print("|---|--:|--:|--:|---|--:|--:|--:|--:|")
    for label, (setting, work) in ROWS.items():
        [(ours, peer, best)] = await race(setting, [work], options)
        shown = [f"{_rate(each)} | {each.mean:,.2f} | {each.p99:,.2f}" for each in (ours, best)]
        print(f"| {label} | {shown[0]} | {peer} | {shown[1]} | {_ratio(ours, best)} |", flush=True)


def _works(tools, search):
    if search:
        return [Work("search", callers) for callers in (1, CROWD)]
    methods = USES if tools == FEW else ("tools/call",)
    lists = [Work("tools/list", callers) for callers in (1, CROWD if tools == FEW else CROWD_OF_LARGE)]
    crowds = zip(SIZES, (CROWD, CROWD_OF_LARGE), strict=True)
    loads = [(callers, size) for size, crowd in crowds for callers in (1, crowd)]
    return [Work(method, *each) for method in methods for each in loads] + lists


async def cross(options):
    for door in options.doors:
        print(f"\n| Through {door} | Tools | Callers | {' | '.join(f'To {each}' for each in options.upstreams)} |")
        print(f"|---|--:|--:|{'--:|' * len(options.upstreams)}")
        for search, tools in itertools.product((False, True), (FEW, MANY)):
            works, columns = _works(tools, search), []
            for upstream in options.upstreams:
                if search and upstream != "in-process":  # No server is asked, and this is where FastMCP does best.
                    columns.append([""] * len(works))
                    continue
                results = await race(Setting(door, upstream, tools, search=search), works, options)
                columns.append([_cell(*each) for each in results])
            for work, *cells in zip(works, *columns, strict=True):
                what = f"`{work.method}`{', 10 MB' * (work.size == SIZES[-1])}"
                print(f"| {what} | {tools:,} | {work.callers:,} | {' | '.join(cells)} |", flush=True)


async def large(options):
    """The part of the cross where 10 MB pass between processes, with few tools.

    To save time, it leaves out the proxies where the full cross shows that they are not the best peer.
    """
    works = [Work(method, callers, SIZES[-1]) for method in options.methods for callers in options.callers]
    print(f"| 10 MB | {' | '.join(f'`{work.method}`, {work.callers}' for work in works)} |")
    print(f"|---|{'--:|' * len(works)}")
    for door, upstream in itertools.product(options.doors, options.upstreams):
        if (door, upstream) != ("library", "in-process"):
            without = ["mcp-proxy (PyPI)"] if door == "sse" else ["mcp-proxy (PyPI)", "mcp-proxy (npm)"]
            results = await race(Setting(door, upstream, FEW), works, options, without)
            print(f"| {door} to {upstream} | {' | '.join(_cell(*each) for each in results)} |", flush=True)


def _cell(ours, peer, best):
    initial = {"FastMCP": "F", "official SDK": "S", "mcp-proxy (npm)": "N", "mcp-proxy (PyPI)": "P"}[peer]
    return f"{_rate(ours)} ({f'{_ratio(ours, best)} {initial}' if best.rate else 'alone'})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cross", action="store_true")
    parser.add_argument("--large", action="store_true", help="only the cross's 10 MB cells that cross a process")
    parser.add_argument("--doors", nargs="+", choices=DOORS, default=DOORS)
    parser.add_argument("--upstreams", nargs="+", choices=UPSTREAMS, default=UPSTREAMS)
    parser.add_argument("--methods", nargs="+", choices=USES, default=USES, help="with --large")
    parser.add_argument("--callers", nargs="+", type=int, default=(1, CROWD_OF_LARGE), help="with --large")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--patience", type=float, default=6, help="seconds after which a peer's round is cut short")
    if parser.parse_args().large:
        parser.set_defaults(rounds=1, seconds=0.3, patience=3)
    options = parser.parse_args()
    table = cross if options.cross else rows
    with prepared():
        uvloop.run((large if options.large else table)(options))


if __name__ == "__main__":
    main()
