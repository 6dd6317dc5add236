"""A stage may be any kind of callable."""

import functools

from toolbus.protocol.endpoint import Context, Request, chain


def marked(mark, request, ctx, onward):
    return onward(Request(request.method + mark, {}), ctx)


async def function(request, ctx, onward):
    return await marked("f", request, ctx, onward)


def with_defaults(request, ctx, onward, mark="d"):
    return marked(mark, request, ctx, onward)


def with_keywords(request, ctx, onward, *, mark="k"):
    return marked(mark, request, ctx, onward)


@functools.wraps(function)
def decorated(*arguments):
    return marked("w", *arguments)


class Stage:
    def __call__(self, request, ctx, onward):
        return marked("o", request, ctx, onward)

    @classmethod
    def of_the_class(cls, request, ctx, onward):
        return marked("c", request, ctx, onward)


async def test_stages_run_in_order_and_one_may_stand_twice():
    async def last(request, ctx):
        return {"passed": request.method}

    stages = [function, with_defaults, with_keywords, decorated, None, Stage(), Stage.of_the_class]
    handler = chain([*stages, functools.partial(marked, "p"), function], last)
    assert await handler(Request("", {}), Context()) == {"passed": "fdkwocpf"}
