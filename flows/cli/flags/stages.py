"""The commands that sample, score and train."""

from rollmill.flows.cli.flags import shared

_ALGOS = ["grpo", "dpo", "sft"]


def add(command: shared.NewCommand) -> None:
    run = command(
        "run",
        "generate, train and evaluate, round after round",
        "quickstart",
        "letter-counting --rounds 100 --out runs/letters",
        "philosophy --algo dpo",
    )
    shared.add(
        run,
        shared.recipe,
        shared.amounts,
        shared.engine,
        shared.scoring,
        shared.budgets,
        shared.cluster,
        shared.common,
    )
    run.add_argument("--rounds", type=int, metavar="N", help="rounds, besides a warm start")
    run.add_argument("--algo", choices=_ALGOS, help="default: the recipe's")
    run.add_argument(
        "--max-staleness",
        type=int,
        metavar="N",
        help="sample up to N rounds ahead of the trainer; 0: one after the other",
    )
    run.add_argument("--no-train", action="store_true", default=None, help="only sample and score")

    generate = command(
        "generate",
        "sample, score, filter and store groups of answers",
        "letter-counting --small --groups 50",
        "letter-counting --base-url http://localhost:8000/v1 --keep 1000",
        "letter-counting --engine openai --model gpt-4.1-mini --level 5 --groups 20",
    )
    shared.add(
        generate,
        shared.recipe,
        shared.amounts,
        shared.engine,
        shared.scoring,
        shared.budgets,
        shared.cluster,
        shared.common,
    )

    estimate = command(
        "estimate",
        "sample a few groups, and project hours, cost and the share kept",
        "letter-counting --keep 10000 --set budget.dollars_per_hour=2.5",
        "math --engine openai --model NAME --set 'policy.price={input: 0.4, output: 1.6}'",
    )
    shared.add(estimate, shared.recipe, shared.amounts, shared.engine, shared.scoring)
    shared.add(estimate, shared.budgets, shared.common, shared.as_json)
    estimate.add_argument("--rounds", type=int, metavar="N", help="project N rounds (default: 1)")
    estimate.add_argument(
        "--sample", type=int, default=32, metavar="N", help="groups to sample now (default: 32)"
    )

    train = command(
        "train",
        "train a policy on stored rollouts",
        "runs/letters --algo grpo",
        "runs/teacher --algo sft --model HuggingFaceTB/SmolLM2-135M-Instruct",
        "hf://datasets/OWNER/NAME --algo dpo --set 'train.devices=[0, 1]'",
    )
    train.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run folder, or hf://datasets/OWNER/NAME"
    )
    train.add_argument("--algo", choices=_ALGOS, help="default: the first run's")
    shared.add(train, shared.common)

    merge = command("merge", "write a policy as a plain model", "runs/trained --out models/mine")
    merge.add_argument("policy", metavar="POLICY", help="a policy folder, or a run for its newest")
    merge.add_argument("--out", metavar="DIR", help="a new folder (default: under runs/)")
    merge.add_argument("--model", help="the base model, if it is not where the policy says")
    merge.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="default: float32, as 16 bits round part of a small update away",
    )

    evaluate = command(
        "evaluate",
        "measure a model or a policy on held-out tasks",
        "quickstart --policy runs/first/policies/0002",
        "letter-counting --set evaluation.file=tasks.csv --json",
    )
    shared.add(
        evaluate,
        shared.recipe,
        shared.engine,
        shared.scoring,
        shared.budgets,
        shared.cluster,
        shared.common,
        shared.as_json,
    )
    evaluate.add_argument(
        "--against", metavar="POLICY", help="compare, task by task, with this policy or `base`"
    )
    evaluate.add_argument(
        "--samples", type=int, metavar="K", help="answers to each task, for pass@k (default: 1)"
    )

    score = command(
        "score",
        "grade completions that were made elsewhere",
        "math --tasks answers.jsonl",
        "philosophy --tasks answers.csv --judge-url http://localhost:8000/v1 --judge-model NAME",
    )
    shared.add(
        score,
        shared.recipe,
        shared.scoring,
        shared.budgets,
        shared.folder,
        shared.mirror,
        shared.fields,
    )

    rescore = command(
        "rescore",
        "apply a new scorer or filter to a run's samples, in a new run",
        "runs/letters --set filter.max_pass_rate=0.95",
        "runs/essays --recipe stricter.yaml",
    )
    rescore.add_argument("runs", nargs=1, metavar="RUN", help="a run folder")
    rescore.add_argument("--recipe", help="take env, judge and filter from this recipe")
    shared.add(
        rescore,
        shared.small,
        shared.scoring,
        shared.budgets,
        shared.folder,
        shared.mirror,
        shared.fields,
    )

    validate = command(
        "validate", "check an environment without a model", "mine.yaml", "math --tasks sums.csv"
    )
    shared.add(validate, shared.recipe, shared.scoring, shared.fields)

    calibrate = command(
        "calibrate",
        "measure a judge against labelled pairs",
        "philosophy --small --labels pairs.jsonl",
    )
    calibrate.add_argument("--labels", required=True, metavar="FILE", help="the labelled pairs")
    shared.add(
        calibrate,
        shared.recipe,
        shared.scoring,
        shared.budgets,
        shared.folder,
        shared.mirror,
        shared.fields,
        shared.as_json,
    )
