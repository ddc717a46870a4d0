"""The README of a published dataset, and of a published policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.datasets.publish import columns
from rollmill.pipeline.datasets.publish.markdown import card, code, table, text
from rollmill.pipeline.datasets.publish.origins import NOT_KNOWN, Origin, model_flag

_SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
_MOST_PASS_RATES = 20
_LOAD_WHOLE = """from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("{}")"""
_LOAD_ADAPTER = """from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("{}")"""


@dataclass(frozen=True)
class About:
    """What both kinds of card state."""

    name: str
    licence: str | None
    origins: Sequence[Origin]
    remake: Sequence[str]

    @property
    def judges(self) -> list[str]:
        return list(dict.fromkeys(own.name for own in self.origins if own.role == "judge"))


@dataclass(frozen=True)
class Contents:
    rows: Mapping[str, int]
    """By config or table; those without rows are missing."""
    funnel: Sequence[Mapping[str, Any]]
    pass_rates: Sequence[Mapping[str, Any]]
    """The rows of those two queries."""
    removed_left_out: int
    removed_included: int
    judges: Sequence[str]
    trained_policies: bool
    """Some rows come from other weights than the named model's."""


def dataset_card(about: About, contents: Contents) -> str:
    rows, name = contents.rows, about.name
    configs = [config for config in columns.CONFIGS if config in rows]
    hub_tasks = [own.name for own in about.origins if own.is_on_hub and own.role == "tasks"]
    metadata = {
        "pretty_name": name.partition("/")[2],
        "license": about.licence,
        "task_categories": ["text-generation"],
        "tags": ["rollmill", "synthetic", *["model-labelled"] * bool(contents.judges)],
        "size_categories": [_SIZES[min(max(len(str(rows["rollouts"])) - 3, 0), len(_SIZES) - 1)]],
        "source_datasets": list(dict.fromkeys(hub_tasks)),
        "configs": [_config(config) for config in configs],
    }
    others = [(f"{t}/", rows[t], what) for t, what in columns.OTHER_TABLES.items() if t in rows]
    place = f"hf://datasets/{name}"
    training = f"rollmill train {place} --algo sft{model_flag(about.origins)}"
    return card(
        metadata,
        [
            f"# {text(name)}",
            f"{rows['rollouts']:,} scored answers, in groups by task, made with rollmill.",
            _model_labelled(contents.judges),
            table(["config", "rows", "holds"], [(c, rows[c], columns.CONFIGS[c]) for c in configs]),
            *(
                f"There is no `{config}` config: {why}."
                for config, why in columns.WHY_EMPTY.items()
                if config not in rows
            ),
            code(
                "python",
                "from datasets import load_dataset\n\n"
                f'rows = load_dataset("{name}", "rollouts", split="train")',
            ),
            "The repository is also a run folder:",
            code("sh", f"rollmill query {place} pass_rate\n{training}"),
            table(["folder", "rows", "holds"], others) if others else "",
            *_sources(about),
            "Some answers come from policies that were trained from this model; `policy_id` tells "
            "them apart. Their weights are not in this repository." * contents.trained_policies,
            *_sampling(contents),
            *_selection(contents),
            "## Columns of `rollouts`",
            table(["columns", "meaning"], columns.ROLLOUTS.items()),
            *about.remake,
        ],
    )


def policy_card(about: About, record: Mapping[str, Any], *, is_whole: bool) -> str:
    base = next((own for own in about.origins if own.role == "base model"), None)
    on_hub = base.name if base and base.is_on_hub else None
    metadata = {
        "library_name": "transformers" if is_whole else "peft",
        "license": about.licence,
        "pipeline_tag": "text-generation",
        "base_model": on_hub,
        "base_model_relation": on_hub and ("finetune" if is_whole else "adapter"),
        "tags": ["rollmill", *([record["algo"]] if "algo" in record else [])],
    }
    facts = [(key, record[key]) for key in ("algo", "version", "policy_id") if key in record]
    return card(
        metadata,
        [
            f"# {text(about.name)}",
            f"{'A model' if is_whole else 'A LoRA adapter'} that was trained with rollmill.",
            _model_labelled(about.judges),
            code("python", (_LOAD_WHOLE if is_whole else _LOAD_ADAPTER).format(about.name)),
            "Its base model was a local folder. Load that model yourself, and give it to "
            "`PeftModel.from_pretrained` with this repository's name." * (not (is_whole or on_hub)),
            table(["last training", ""], [*facts, ("updates", len(record["steps"]))])
            if "steps" in record
            else "",
            *_sources(about),
            *about.remake,
        ],
    )


def _config(name: str) -> dict[str, Any]:
    files = "rollouts/*/*.parquet" if name == "rollouts" else f"{name}/*.parquet"
    default = {"default": True} if name == "rollouts" else {}
    return {"config_name": name, **default, "data_files": [{"split": "train", "path": files}]}


def _model_labelled(judges: Sequence[str]) -> str:
    names = ", ".join(map(text, judges))
    return f"**The rewards are model-labelled**: a judge model gave them ({names})." * bool(judges)


def _sources(about: About) -> list[str]:
    rows = [(own.role, own.name, own.revision, own.licence) for own in about.origins]
    own = f"Published under {text(about.licence)}." if about.licence else "No licence is given."
    return [
        "## Sources and licences",
        table(["source", "name", "revision", "licence"], rows) if rows else "",
        f"{own} A source's licence is what its own card or package states; “{NOT_KNOWN}” is no "
        "permission.",
    ]


def _sampling(contents: Contents) -> list[str]:
    if not (rates := contents.pass_rates[-_MOST_PASS_RATES:]):
        return []
    names = [name for name in rates[0] if any(row[name] is not None for row in rates)]
    return [
        "## Pass rates",
        "How often the model was right, over all that was sampled"
        + ", before curation" * bool(contents.removed_left_out or contents.removed_included)
        + ". `share_kept` is the share of groups that the filter kept for GRPO and DPO."
        + " These are the last rows of the query `pass_rate`." * (rates != contents.pass_rates),
        table(names, [[row[name] for name in names] for row in rates]),
    ]


def _selection(contents: Contents) -> list[str]:
    """The filter removes nothing from the dataset, so it is no step of this funnel."""
    steps = [row for row in contents.funnel if row["stage"] != "filter"]
    marks = [(row["step"], row["dropped"]) for row in contents.funnel if row["stage"] == "filter"]
    left, kept = steps[-1]["remaining"], contents.funnel[-1]["remaining"]
    examples = contents.rows.get("sft", 0)
    uses = f"{examples:,} are in `sft`, and {kept:,} are `kept` for GRPO and DPO."
    return [
        "## Funnel",
        table(list(steps[0]), [list(row.values()) for row in steps]) if len(steps) > 1 else "",
        _removed(contents),
        f"Of the {left:,} rows{' that remain' * (len(steps) > 1)}, {uses}"
        + " Those that are not `kept` are published too, and say why:" * bool(marks),
        table(["drop_reason", "rows"], marks) if marks else "",
    ]


def _removed(contents: Contents) -> str:
    if count := contents.removed_left_out:
        return (
            f"The {count:,} rows that curation removed are not published. `removed/` has their "
            "scores and counts, without any text, from which rollmill's queries and report get "
            "true figures about sampling. An average over `rollouts` describes only the selection."
        )
    if count := contents.removed_included:
        return (
            f"`rollouts` includes the {count:,} rows that curation removed: `removed` is true for "
            "them. They are not in `sft` or `dpo`."
        )
    return ""
