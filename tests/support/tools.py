"""Calls tools as a model would."""

import asyncio
import json

from rollmill import EnvSettings
from rollmill.pipeline.envs.tools.toolbox import RecipeTools

# An MCP server that starts in a hundredth of the SDK's time, and can misbehave.
SCRIPTED_SERVER = """
import json, os, sys, time
if os.path.exists("broken"):
    sys.exit("cannot log in with " + sys.argv[-1])
count = 0
for request in map(json.loads, sys.stdin):
    reply = {"error": {"code": -32601, "message": "no such method"}}
    if request["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
        reply = {"result": {"protocolVersion": "2025-06-18", **about}}
    elif request["method"] == "tools/list":
        name, more = ("count", {}) if request.get("params", {}).get("cursor") else (
            "act", {"nextCursor": "2"})
        reply = {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}}], **more}}
    elif request["method"] == "tools/call":
        how = request["params"]["arguments"].get("how")
        count += 1
        reply = {"result": {"content": [{"type": "text", "text": str(count)}]}}
        if how == "die":
            sys.exit("out of luck")
        elif how == "hang":
            time.sleep(1)
        elif how == "refuse":
            reply = {"error": {"code": -32602, "message": "bad key " + sys.argv[-1]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def called(name: str, /, **arguments) -> dict:
    return {"function": {"name": name, "arguments": json.dumps(arguments)}}


async def episode(recipe_tools: RecipeTools, *calls: dict, own=()) -> list[str]:
    toolbox = await recipe_tools.toolbox(own, has_state=True)
    try:
        answers = [await toolbox.call(call) for call in calls]
    finally:
        await toolbox.close()
    assert all(answer.text.startswith("Error: ") for answer in answers if answer.is_error)
    return [answer.text for answer in answers]


def results(own, *calls: dict, **settings) -> list[str]:
    recipe_tools = RecipeTools(EnvSettings(name="x", **settings))
    try:
        return asyncio.run(episode(recipe_tools, *calls, own=own))
    finally:
        recipe_tools.close()
