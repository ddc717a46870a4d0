"""The README of a published dataset or policy. Users' and models' text stays text in it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.datasets.publish import columns
from rollmill.pipeline.datasets.publish.markdown import code, table, text
from rollmill.pipeline.datasets.publish.opening import Opening
from rollmill.pipeline.datasets.publish.provenance import (
    NOT_KNOWN,
    Origin,
    Reproduction,
    as_yaml,
    model_flag,
)
from rollmill.pipeline.recipe.files import lookup
from rollmill.schemas.tables import SCHEMAS

_SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
_MAX_PASS_RATES = 20
_LOAD_DATASET = """from datasets import load_dataset

rows = load_dataset("{}", split="train")"""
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
    opening: Opening
    withheld_columns: Sequence[str]
    """The user's that are not published. The card does not name them."""
    funnel: Sequence[Mapping[str, Any]]
    pass_rates: Sequence[Mapping[str, Any]]
    """The rows of those two queries."""
    removed_left_out: int
    removed_included: int
    judges: Sequence[str]
    trained_policies: bool
    """Some rows come from other weights than the named model's."""


def dataset_card(info: CardInfo, stats: DatasetStats) -> str:
    rows, name, opening = stats.rows, info.name, stats.opening
    configs = [config for config in columns.CONFIGS if config in rows]
    hub_tasks = [own.name for own in info.origins if own.is_on_hub and own.role == "tasks"]
    metadata = {
        "pretty_name": name.partition("/")[2],
        "license": info.licence,
        "task_categories": ["text-generation"],
        "tags": ["rollmill", "synthetic", *["model-labelled"] * bool(stats.judges)],
        "size_categories": [_SIZES[min(max(len(str(opening.rows)) - 3, 0), len(_SIZES) - 1)]],
        "source_datasets": list(dict.fromkeys(hub_tasks)),
        "configs": [_config(config, opening.config) for config in configs],
    }
    others = [(f"{t}/", rows[t], what) for t, what in columns.OTHER_TABLES.items() if t in rows]
    place = f"hf://datasets/{name}"
    commands = [f"rollmill query {place} pass_rate"] * opening.is_scored
    commands.append(f"rollmill train {place} --algo sft{model_flag(info.origins)}")
    return _card(
        metadata,
        [
            f"# {text(name)}",
            opening.summary(),
            _model_labelled(stats.judges),
            code("python", _LOAD_DATASET.format(name)),
            *opening.sections(),
            "## Configs",
            f"The default is `{opening.config}`.",
            table(["config", "rows", "holds"], [(c, rows[c], columns.CONFIGS[c]) for c in configs]),
            *(
                f"There is no `{config}` config: {why}."
                for config, why in stats.missing_configs.items()
            ),
            f"`sft`: {stats.sft_caveat}" if stats.sft_caveat and "sft" in rows else "",
            "The repository is also a run folder:",
            code("sh", "\n".join(commands)),
            table(["folder", "rows", "holds"], others) if others else "",
            *_sources(info),
            "Some answers come from policies that were trained from this model; `policy_id` tells "
            "them apart. Their weights are not in this repository." * stats.trained_policies,
            *_sampling(stats),
            *_selection(stats),
            "## Columns of `rollouts`",
            table(["columns", "meaning"], _column_meanings()),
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
            f"# {text(info.name)}",
            f"{'A model' if is_whole else 'A LoRA adapter'} that was trained with rollmill.",
            _model_labelled(info.judges),
            code("python", (_LOAD_WHOLE if is_whole else _LOAD_ADAPTER).format(info.name)),
            "Its base model was a local folder. Load that model yourself, and give it to "
            "`PeftModel.from_pretrained` with this repository's name." * (not (is_whole or on_hub)),
            table(["last training", ""], [*facts, ("updates", len(record["steps"]))])
            if "steps" in record
            else "",
            *_sources(info),
            *_reproduction(info),
        ],
    )


def _column_meanings() -> list[tuple[str, str]]:
    described = ", ".join(columns.ROLLOUTS).split(", ")
    others = [name for name in SCHEMAS["rollouts"].names if name not in described]
    return [*columns.ROLLOUTS.items(), *((name, "") for name in others)]


def _reproduction(info: CardInfo) -> list[str]:
    if info.reproduction is None:
        return []
    recipes = [
        f"<details><summary>{name}</summary>\n\n{code('yaml', content)}\n\n</details>"
        for name, content in info.reproduction.recipes.items()
    ]
    return [
        "## To make it again",
        code("sh", "\n".join([*info.reproduction.commands, info.publish_command])),
        "Server addresses were taken out, and local files and folders are given by name only: "
        "supply your own, also for words in capitals. Sampling may give other tokens. "
        "The recipe holds the seed; for new answers, change `sampling.seed`.",
        *(["## Recipe", *recipes] if recipes else []),
    ]


def _config(name: str, default_name: str) -> dict[str, Any]:
    files = "rollouts/*/*.parquet" if name == "rollouts" else f"{name}/*.parquet"
    default = {"default": True} if name == default_name else {}
    return {"config_name": name, **default, "data_files": [{"split": "train", "path": files}]}


def _model_labelled(judges: Sequence[str]) -> str:
    names = ", ".join(map(text, judges))
    return f"**The rewards are model-labelled**: a judge model gave them ({names})." * bool(judges)


def _sources(info: CardInfo) -> list[str]:
    rows = [(own.role, own.name, own.revision, own.licence) for own in info.origins]
    own = f"Published under {text(info.licence)}." if info.licence else "No licence is given."
    return [
        "## Sources and licences",
        table(["source", "name", "revision", "licence"], rows) if rows else "",
        f"{own} A source's licence is what its own card or package states; “{NOT_KNOWN}” is no "
        "permission.",
    ]


def _sampling(stats: DatasetStats) -> list[str]:
    if not (stats.opening.is_scored and (rates := stats.pass_rates[-_MAX_PASS_RATES:])):
        return []
    names = [name for name in rates[0] if any(row[name] is not None for row in rates)]
    return [
        "## Pass rates",
        "How often the model was right, over all that was sampled"
        + ", before curation" * bool(stats.removed_left_out or stats.removed_included)
        + f". `share_kept` is the share of groups that the filter kept{_use_of_kept(stats)}."
        + " These are the last rows of the query `pass_rate`." * (rates != stats.pass_rates),
        table(names, [[row[name] for name in names] for row in rates]),
    ]


def _selection(stats: DatasetStats) -> list[str]:
    """The filter removes nothing from the dataset, so it is no step of this funnel."""
    steps = [row for row in stats.funnel if row["stage"] != "filter"]
    marks = [(row["step"], row["dropped"]) for row in stats.funnel if row["stage"] == "filter"]
    left, kept = steps[-1]["remaining"], stats.funnel[-1]["remaining"]
    examples = stats.rows.get("sft", 0)
    uses = f"{examples:,} are in `sft`, and {kept:,} are `kept`{_use_of_kept(stats)}."
    return [
        "## Funnel",
        table(list(steps[0]), [list(row.values()) for row in steps]) if len(steps) > 1 else "",
        _removed(stats),
        f"Of the {left:,} rows{' that remain' * (len(steps) > 1)}, {uses}"
        + " Those that are not `kept` are published too, and say why:" * bool(marks),
        table(["drop_reason", "rows"], marks) if marks else "",
    ]


def _use_of_kept(stats: DatasetStats) -> str:
    keeps_rows = lookup(stats.opening.description, "recipe.filter.keep") == "passed"
    return "" if keeps_rows else " for GRPO and DPO"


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
            "them. They are in no other config."
        )
    return ""


def _card(metadata: dict[str, Any], paragraphs: Iterable[str]) -> str:
    stated = as_yaml({name: value for name, value in metadata.items() if value})
    return "\n\n".join([f"---\n{stated}---", *filter(None, paragraphs)]) + "\n"
