"""Calls tools as a model would."""

import asyncio
import json

from rollmill import EnvSettings
from rollmill.pipeline.envs.tools.toolbox import RecipeTools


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
