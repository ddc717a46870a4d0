"""How a dataset card begins: what the rows are, one of them, the prompt, and any earlier steps."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.datasets.publish.markdown import code, table, text
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.store.lineage import CHAIN, SOURCE_RUN, step_name
from rollmill.pipeline.text import shortened
from rollmill.schemas.records import Message

_MAX_MESSAGES, _MAX_TEXT_CHARS, _MAX_ITEMS = 10, 500, 5
_ROWS_ARE = {
    "table": "replies of {model} to {tasks}",
    "sft": "conversations in which {model} answers {tasks}",
    "dpo": "pairs of a better and a worse reply of {model} to {tasks}",
    "rollouts": "replies of {model} to {tasks}, right or wrong",
}


@dataclass(frozen=True)
class Opening:
    description: Tree
    """The published run.json."""
    config: str
    """The default one."""
    rows: int
    is_scored: bool
    is_curated: bool
    fields: Sequence[str]
    renamed: Mapping[str, str]
    example_row: Mapping[str, Any] | None
    conversation: Sequence[Message]
    has_episodes: bool

    def summary(self) -> str:
        recipe = self.description["recipe"]
        env, model = lookup(recipe, "env.name"), lookup(recipe, "policy.model")
        if self._earlier:
            tasks = "prompts made from the rows of an earlier step"
        elif file := lookup(recipe, "env.tasks.path"):
            made = "prompts made from the rows" if lookup(recipe, "env.template") else "the tasks"
            tasks = f"{made} of {text(file)}"
        else:
            tasks = f"tasks of the environment {text(env)}"
        what = _ROWS_ARE[self.config].format(model=text(model or "a model"), tasks=tasks)
        sentences = [f"{self.rows:,} {what}, made with rollmill."]
        if self.fields:
            sentences.append(f"Each has the typed fields {', '.join(map(text, self.fields))}.")
        if self.config in ("table", "sft"):
            sentences.append(
                "Every reply is whole, and passed the run's checks."
                if self.is_scored
                else "Every reply is whole. None was scored."
            )
        return " ".join(sentences + ["They are those that curation left."] * self.is_curated)

    def sections(self) -> list[str]:
        prompt = _prompt(self.description)
        for old, new in self.renamed.items():
            prompt.append(f"The prompt's {text(old)} is the column {text(new)} of `table`.")
        return [*self._example(), *["## The prompt"] * bool(prompt), *prompt, *self._chain()]

    @property
    def _earlier(self) -> list[Tree]:
        return list(self.description.get(CHAIN, []))

    def _example(self) -> list[str]:
        if self.example_row is not None:
            shown = json.dumps(_short(self.example_row), indent=2, ensure_ascii=False, default=str)
            return ["## One row", code("json", shown)]
        if not (messages := list(map(_message, self.conversation))):
            return []
        if (surplus := len(messages) - _MAX_MESSAGES) > 1:
            messages[_MAX_MESSAGES - 2 : -2] = [f"({surplus} more messages)"]
        title = "## One episode" if self.has_episodes else "## One example"
        return [title, code("text", "\n\n".join(messages))]

    def _chain(self) -> list[str]:
        if not (earlier := self._earlier):
            return []
        names = {own["run_id"]: step_name(own) for own in earlier}
        rows = [[step_name(own), *_step(own, names)] for own in earlier]
        rows.append(["(this dataset)", *_step(self.description, names)])
        paragraphs = ["## The chain", table(["step", "reads", "does", "model"], rows)]
        for own in earlier:
            if own["command"] != "curate" and (prompt := _prompt(own)):
                paragraphs += [f"### {text(step_name(own))}", *prompt]
        return [
            *paragraphs,
            "The earlier steps' rows are not in this repository. In `tasks/`, `parent_rollout_id` "
            "is the row of the step before.",
        ]


def _step(description: Tree, names: Mapping[str, str]) -> list[str | None]:
    recipe, command = description["recipe"], description["command"]
    if parents := description.get("parents"):
        reads = (names.get(own["run_id"], own.get("path", "a run")) for own in parents)
        steps = (name.removeprefix("curate.") for name in description["flags"]["fields"])
        does = f"curate: {', '.join(steps)}" if command == "curate" else command
        return [", ".join(reads), does, None]
    source = lookup(recipe, "env.tasks") or {}
    parts = [
        names.get(description.get(SOURCE_RUN, ""), source.get("path", "generated tasks")),
        source.get("explode") and f"a row for each of its {source['explode']}",
        source.get("where") and f"where {source['where']}",
    ]
    fields = ", ".join(lookup(description, "fields_schema.properties") or ())
    does = f"{lookup(recipe, 'env.name')}" + f", with the fields {fields}" * bool(fields)
    return [", ".join(filter(None, parts)), does, lookup(recipe, "policy.model")]


def _prompt(description: Tree) -> list[str]:
    titles = {
        "system": "The system prompt:",
        "template": "The template, with `{column}` filled in:",
    }
    return [
        paragraph
        for name, title in titles.items()
        if (own := lookup(description, f"recipe.env.{name}"))
        for paragraph in (title, code("text", str(own)))
    ]


def _short(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _short(own) for name, own in value.items()}
    if isinstance(value, list):
        return [*map(_short, value[:_MAX_ITEMS]), *["…"] * (len(value) > _MAX_ITEMS)]
    return shortened(value, _MAX_TEXT_CHARS) if isinstance(value, str) else value


def _message(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    texts = [message["content"], *(f"calls {own['name']}({own['arguments']})" for own in functions)]
    shown = (shortened(own.strip(), _MAX_TEXT_CHARS) for own in texts[:_MAX_MESSAGES] if own)
    return f"{message['role']}: " + "\n".join(shown)
