"""Each command's options, its call into the pipeline, and its summary.

`--help` imports all of these modules, so they import the pipeline only inside functions.
"""

from rollmill.flows.commands import (
    cancel,
    chain,
    check,
    compare,
    curate,
    export,
    generate,
    importer,
    init,
    publish,
    query,
    recipe,
    report,
    run,
    runs,
    score,
    serve,
    show,
    train,
)
from rollmill.flows.options import Command

_MODELS: tuple[type[Command], ...] = (
    init.InitCommand,
    run.RunCommand,
    generate.GenerateCommand,
    generate.EstimateCommand,
    chain.ChainCommand,
    cancel.CancelCommand,
    train.TrainCommand,
    train.MergeCommand,
    train.EvaluateCommand,
    score.ScoreCommand,
    score.RescoreCommand,
    score.ValidateCommand,
    score.CalibrateCommand,
    runs.RunsCommand,
    recipe.PrintRecipeCommand,
    compare.CompareCommand,
    query.QueryCommand,
    show.ShowCommand,
    report.ReportCommand,
    curate.CurateCommand,
    export.ExportCommand,
    importer.ImportCommand,
    publish.PublishCommand,
    check.CheckCommand,
    serve.ServeCommand,
)
COMMANDS = {model.command: model for model in _MODELS}
