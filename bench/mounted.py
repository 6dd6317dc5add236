"""What `upstream.py` offers, written for a framework to run in its own process. All three take the same decorators."""

SIZES, MARKER = (100, 10_000_000), "bench-marker"
bytes(2**25 - 2**13)  # After freeing this, glibc keeps large blocks, so that callers and upstreams cost little.


def filler(size):
    return MARKER.rjust(size, "x")


def described(number):
    return f"echo{number or ''}", f"Say it back, {number}."


async def echo(text: str) -> str:
    return text


def filled(server, tools, **plain_text):
    for name, description in map(described, range(tools)):
        server.tool(name=name, description=description, **plain_text)(echo)
    server.prompt(name="echo")(echo)
    for size in SIZES:
        server.resource(f"bench://{size}", name=f"note{size}")(_returning(filler(size)))
    return server


def _returning(text):
    async def note() -> str:
        return text

    return note
