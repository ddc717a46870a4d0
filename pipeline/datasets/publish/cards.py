"""The README of a published dataset or policy. Users' and models' text stays text in it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.datasets.publish import columns
from rollmill.pipeline.datasets.publish.provenance import (
    NOT_KNOWN,
    Origin,
    Reproduction,
    as_yaml,
    model_flag,
)
from rollmill.pipeline.text import printable, shortened
from rollmill.schemas.records import Message
from rollmill.schemas.tables import SCHEMAS

_MARKUP = re.compile(r"[\\`*\[\]<>|&~#!$@]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=//)|(?<=www)\.")

_SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
_MAX_PASS_RATES = 20
_MAX_MESSAGES, _MAX_TEXT_CHARS = 10, 500
_LOAD_WHOLE = """from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("{}")"""
_LOAD_ADAPTER = """from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("{}")"""


@dataclass(frozen=True)
class CardInfo:
    """What both kinds of card state."""

    name: str
    licence: str | None
    origins: Sequence[Origin]
    reproduction: Reproduction | None
    publish_command: str

    @property
    def judges(self) -> list[str]:
        return list(dict.fromkeys(own.name for own in self.origins if own.role == "judge"))


@dataclass(frozen=True)
class DatasetStats:
    rows: Mapping[str, int]
    """By config or table; those without rows are missing."""
    missing_configs: Mapping[str, str]
    """Why each has no rows."""
    sft_caveat: str | None
    episode: Sequence[Message]
    """One to show, where the run has any."""
    funnel: Sequence[Mapping[str, Any]]
    pass_rates: Sequence[Mapping[str, Any]]
    """The rows of those two queries."""
    removed_left_out: int
    removed_included: int
    judges: Sequence[str]
    trained_policies: bool
    """Some rows come from other weights than the named model's."""


def dataset_card(info: CardInfo, stats: DatasetStats) -> str:
    rows, name = stats.rows, info.name
    configs = [config for config in columns.CONFIGS if config in rows]
    hub_tasks = [own.name for own in info.origins if own.is_on_hub and own.role == "tasks"]
    metadata = {
        "pretty_name": name.partition("/")[2],
        "license": info.licence,
        "task_categories": ["text-generation"],
        "tags": ["rollmill", "synthetic", *["model-labelled"] * bool(stats.judges)],
        "size_categories": [_SIZES[min(max(len(str(rows["rollouts"])) - 3, 0), len(_SIZES) - 1)]],
        "source_datasets": list(dict.fromkeys(hub_tasks)),
        "configs": [_config(config) for config in configs],
    }
    others = [(f"{t}/", rows[t], what) for t, what in columns.OTHER_TABLES.items() if t in rows]
    unit = "episodes" if stats.episode else "answers"
    place = f"hf://datasets/{name}"
    training = f"rollmill train {place} --algo sft{model_flag(info.origins)}"
    return _card(
        metadata,
        [
            f"# {_text(name)}",
            f"{rows['rollouts']:,} scored {unit}, in groups by task, made with rollmill.",
            _model_labelled(stats.judges),
            _table(
                ["config", "rows", "holds"], [(c, rows[c], columns.CONFIGS[c]) for c in configs]
            ),
            *(
                f"There is no `{config}` config: {why}."
                for config, why in stats.missing_configs.items()
            ),
            _code(
                "python",
                "from datasets import load_dataset\n\n"
                f'rows = load_dataset("{name}", "rollouts", split="train")',
            ),
            f"`sft`: {stats.sft_caveat}" if stats.sft_caveat and "sft" in rows else "",
            "The repository is also a run folder:",
            _code("sh", f"rollmill query {place} pass_rate\n{training}"),
            _table(["folder", "rows", "holds"], others) if others else "",
            *_episode(stats.episode),
            *_sources(info),
            "Some answers come from policies that were trained from this model; `policy_id` tells "
            "them apart. Their weights are not in this repository." * stats.trained_policies,
            *_sampling(stats),
            *_selection(stats),
            "## Columns of `rollouts`",
            _table(["columns", "meaning"], _column_meanings()),
            *_reproduction(info),
        ],
    )


def policy_card(info: CardInfo, record: Mapping[str, Any], *, is_whole: bool) -> str:
    base = next((own for own in info.origins if own.role == "base model"), None)
    on_hub = base.name if base and base.is_on_hub else None
    metadata = {
        "library_name": "transformers" if is_whole else "peft",
        "license": info.licence,
        "pipeline_tag": "text-generation",
        "base_model": on_hub,
        "base_model_relation": on_hub and ("finetune" if is_whole else "adapter"),
        "tags": ["rollmill", *([record["algo"]] if "algo" in record else [])],
    }
    facts = [(key, record[key]) for key in ("algo", "version", "policy_id") if key in record]
    return _card(
        metadata,
        [
            f"# {_text(info.name)}",
            f"{'A model' if is_whole else 'A LoRA adapter'} that was trained with rollmill.",
            _model_labelled(info.judges),
            _code("python", (_LOAD_WHOLE if is_whole else _LOAD_ADAPTER).format(info.name)),
            "Its base model was a local folder. Load that model yourself, and give it to "
            "`PeftModel.from_pretrained` with this repository's name." * (not (is_whole or on_hub)),
            _table(["last training", ""], [*facts, ("updates", len(record["steps"]))])
            if "steps" in record
            else "",
            *_sources(info),
            *_reproduction(info),
        ],
    )


def _episode(messages: Sequence[Message]) -> list[str]:
    if not messages:
        return []
    shown = list(map(_message, messages))
    if (surplus := len(shown) - _MAX_MESSAGES) > 1:
        shown[_MAX_MESSAGES - 2 : -2] = [f"({surplus} more messages)"]
    return ["## One episode", _code("text", "\n\n".join(shown))]


def _message(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    texts = [message["content"], *(f"calls {own['name']}({own['arguments']})" for own in functions)]
    shown = (shortened(text.strip(), _MAX_TEXT_CHARS) for text in texts[:_MAX_MESSAGES] if text)
    return f"{message['role']}: " + "\n".join(shown)


def _column_meanings() -> list[tuple[str, str]]:
    described = ", ".join(columns.ROLLOUTS).split(", ")
    others = [name for name in SCHEMAS["rollouts"].names if name not in described]
    return [*columns.ROLLOUTS.items(), *((name, "") for name in others)]


def _reproduction(info: CardInfo) -> list[str]:
    if info.reproduction is None:
        return []
    recipes = [
        f"<details><summary>{name}</summary>\n\n{_code('yaml', content)}\n\n</details>"
        for name, content in info.reproduction.recipes.items()
    ]
    return [
        "## To make it again",
        _code("sh", "\n".join([*info.reproduction.commands, info.publish_command])),
        "Server addresses were taken out, and local files and folders are given by name only: "
        "supply your own, also for words in capitals. Sampling may give other tokens. "
        "The recipe holds the seed; for new answers, change `sampling.seed`.",
        *(["## Recipe", *recipes] if recipes else []),
    ]


def _config(name: str) -> dict[str, Any]:
    files = "rollouts/*/*.parquet" if name == "rollouts" else f"{name}/*.parquet"
    default = {"default": True} if name == "rollouts" else {}
    return {"config_name": name, **default, "data_files": [{"split": "train", "path": files}]}


def _model_labelled(judges: Sequence[str]) -> str:
    names = ", ".join(map(_text, judges))
    return f"**The rewards are model-labelled**: a judge model gave them ({names})." * bool(judges)


def _sources(info: CardInfo) -> list[str]:
    rows = [(own.role, own.name, own.revision, own.licence) for own in info.origins]
    own = f"Published under {_text(info.licence)}." if info.licence else "No licence is given."
    return [
        "## Sources and licences",
        _table(["source", "name", "revision", "licence"], rows) if rows else "",
        f"{own} A source's licence is what its own card or package states; “{NOT_KNOWN}” is no "
        "permission.",
    ]


def _sampling(stats: DatasetStats) -> list[str]:
    if not (rates := stats.pass_rates[-_MAX_PASS_RATES:]):
        return []
    names = [name for name in rates[0] if any(row[name] is not None for row in rates)]
    return [
        "## Pass rates",
        "How often the model was right, over all that was sampled"
        + ", before curation" * bool(stats.removed_left_out or stats.removed_included)
        + ". `share_kept` is the share of groups that the filter kept for GRPO and DPO."
        + " These are the last rows of the query `pass_rate`." * (rates != stats.pass_rates),
        _table(names, [[row[name] for name in names] for row in rates]),
    ]


def _selection(stats: DatasetStats) -> list[str]:
    """The filter removes nothing from the dataset, so it is no step of this funnel."""
    steps = [row for row in stats.funnel if row["stage"] != "filter"]
    marks = [(row["step"], row["dropped"]) for row in stats.funnel if row["stage"] == "filter"]
    left, kept = steps[-1]["remaining"], stats.funnel[-1]["remaining"]
    examples = stats.rows.get("sft", 0)
    uses = f"{examples:,} are in `sft`, and {kept:,} are `kept` for GRPO and DPO."
    return [
        "## Funnel",
        _table(list(steps[0]), [list(row.values()) for row in steps]) if len(steps) > 1 else "",
        _removed(stats),
        f"Of the {left:,} rows{' that remain' * (len(steps) > 1)}, {uses}"
        + " Those that are not `kept` are published too, and say why:" * bool(marks),
        _table(["drop_reason", "rows"], marks) if marks else "",
    ]


def _removed(stats: DatasetStats) -> str:
    if count := stats.removed_left_out:
        return (
            f"The {count:,} rows that curation removed are not published. `removed/` has their "
            "scores and counts, without any text, from which rollmill's queries and report get "
            "true figures about sampling. An average over `rollouts` describes only the selection."
        )
    if count := stats.removed_included:
        return (
            f"`rollouts` includes the {count:,} rows that curation removed: `removed` is true for "
            "them. They are not in `sft` or `dpo`."
        )
    return ""


def _card(metadata: dict[str, Any], paragraphs: Iterable[str]) -> str:
    stated = as_yaml({name: value for name, value in metadata.items() if value})
    return "\n\n".join([f"---\n{stated}---", *filter(None, paragraphs)]) + "\n"


def _text(value: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(str(value).split())))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if type(value) is int else "" if value is None else _text(value)


def _code(language: str, content: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{printable(content.rstrip())}\n{fence}"
