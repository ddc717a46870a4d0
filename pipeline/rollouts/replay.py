"""Gives replies that exist already to the environment: for `score`, `rescore` and warm starts."""

from typing import Any

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.episode import EpisodeRunner, ReplayDivergedError
from rollmill.pipeline.rollouts.group import Group
from rollmill.pipeline.rollouts.judge_client import episode_judge_client
from rollmill.pipeline.rollouts.scorer import with_metadata
from rollmill.pipeline.rollouts.transcript import Ending, Transcript
from rollmill.pipeline.scoring.judges.client import gather_or_cancel
from rollmill.pipeline.scoring.verdict import Verdict
from rollmill.pipeline.text import json_column, storable
from rollmill.schemas.records import Message, Rollout, ToolCall


async def replay_group(context: RolloutContext, group: Group) -> dict[str, Verdict]:
    """The verdicts that the episodes give themselves, by `rollout_id`."""
    rollouts = []
    for rollout in (own for own in group.rollouts if own.completion is not None):
        if _needs_replay(context, rollout):
            rollouts.append(rollout)
        elif rollout.stop_reason is None:
            transcript = Transcript.of_rollout(rollout)
            transcript.ending = Ending(
                "max_tokens" if rollout.finish_reason == "length" else "done"
            )
            vars(rollout).update(transcript.conversation_columns(rollout.prompt))
    verdicts = await gather_or_cancel(_replay(context, group, own) for own in rollouts)
    pairs = zip(rollouts, verdicts, strict=True)
    return {rollout.rollout_id: verdict for rollout, verdict in pairs if verdict}


def _needs_replay(context: RolloutContext, rollout: Rollout) -> bool:
    """The default episode has no verdict of its own, so its tools need not run again."""
    lacks_results = rollout.source == "demonstration" and rollout.stop_reason is None
    is_unfinished = rollout.stop_reason == "error" or (lacks_results and context.env.settings.tools)
    return context.env.has_episodes or bool(is_unfinished)


async def _replay(context: RolloutContext, group: Group, rollout: Rollout) -> Verdict | None:
    transcript = Transcript.of_rollout(rollout)
    runner = EpisodeRunner(
        context.env,
        with_metadata(group.task, rollout.metadata),
        rollout.prompt,
        transcript,
        context.recipe.sampling.max_tokens,
        episode_judge_client(context, group.request, rollout.rollout_id, rollout.sample_index),
        stored_stop_reason=rollout.stop_reason,
    )
    try:
        ending = await runner.run()
    except ReplayDivergedError as error:
        verdict = Verdict.failed("replay_diverged", f"the episode's replay differs: {error}")
        transcript.ending = ending = Ending("error", verdict)
    if rollout.stop_reason is None:  # the environment has now answered it for the first time
        vars(rollout).update(transcript.conversation_columns(rollout.prompt))
    elif rollout.stop_reason == "error":
        rollout.stop_reason = ending.stop_reason
    return ending.verdict


def reply_columns(prompt: list[Message], replies: object) -> dict[str, Any]:
    """Of a rollout that was not sampled, from its text or from all that follows its prompt.

    A replay adds the environment's answers that it lacks. Raises ValueError.
    """
    listed = replies if isinstance(replies, list | tuple) else [replies]
    later = [_message(own, place) for place, own in enumerate(listed)]
    if not later or later[0]["role"] != "assistant":
        raise ValueError("does not begin with a reply")
    last = next(own for own in reversed(later) if own["role"] == "assistant")
    return {"prompt": prompt, "messages": [*prompt, *later], "completion": last["content"]}


def demonstration_columns(env: Environment, task: Task, prefill: str) -> dict[str, Any]:
    replies = env.demonstration(task, prefill)
    try:
        return reply_columns(task.prompt, replies)
    except ValueError as error:
        raise InputError(f"The demonstration {replies!r:.60} {error}.") from None


def _message(given: object, place: int) -> Message:
    fields: dict[str, Any] = given if isinstance(given, dict) else {"content": given}
    content, calls = fields.get("content"), fields.get("tool_calls") or ()
    if not isinstance(content, str | int | float) and not (content is None and calls):
        raise ValueError("is not text")
    message: Message = {
        "role": str(fields.get("role") or "assistant"),
        "content": "" if content is None else storable(str(content)),
    }
    if calls:
        message["tool_calls"] = [_call(own, f"call_{place}_{i}") for i, own in enumerate(calls)]
    if fields.get("tool_call_id") is not None:
        message["tool_call_id"] = str(fields["tool_call_id"])
    return message


def _call(given: object, default_id: str) -> ToolCall:
    """In OpenAI's shape, or just a `name` and `arguments`."""
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(given, dict) or not isinstance(function, dict) or "name" not in function:
        raise ValueError("has a tool call without a name")
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json_column(arguments)
    return {
        "id": str(given.get("id") or default_id),
        "type": "function",
        "function": {"name": str(function["name"]), "arguments": text},
    }
