"""A simulated vLLM over HTTP, on a loopback port or a Unix socket."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager

import orjson
from aiohttp import web


@asynccontextmanager
async def serving(server, *, port=0, unix_socket=None):
    """On the running loop. It gives the address."""

    async def respond(request):
        content = await request.read()
        status, reply = await server.handle(request.path, content and orjson.loads(content))
        kind = "application/json" if reply.startswith(b"{") else "text/plain"
        return web.Response(status=status, body=reply, content_type=kind)

    app = web.Application(client_max_size=1 << 28)
    app.router.add_route("*", "/{path:.*}", respond)
    runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True, access_log=None)
    await runner.setup()
    try:
        if unix_socket:
            await web.UnixSite(runner, unix_socket, backlog=4096).start()
            yield f"unix:{unix_socket}"
        else:
            await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


@contextmanager
def serving_in_thread(server, **address):
    loop, context = asyncio.new_event_loop(), serving(server, **address)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
