"""One process of a team. `launch` starts it, and reads what it reports."""

import dataclasses
import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import torch

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.training.job import TrainingEvent, TrainingJob
from rollmill.pipeline.training.launch import JOB_FILE, REPORTS_FILE
from rollmill.pipeline.training.team import ProcessTeam
from rollmill.pipeline.training.trainer import train


def main(meeting: Path, rank: int) -> int:
    def say(message: dict[str, Any]) -> None:
        with (meeting / REPORTS_FILE).open("a") as reports:
            reports.write(json.dumps(message) + "\n")

    def report(progress: TrainingEvent) -> None:
        if rank == 0:
            say(dataclasses.asdict(progress))

    job: TrainingJob = pickle.loads((meeting / JOB_FILE).read_bytes())
    try:
        team = ProcessTeam(job.settings.devices, rank, job.settings.parallel, meeting / "store")
        train(job, team, report)
    except RollmillError as error:
        say({"error": str(error), "is_input": isinstance(error, InputError)})
        return error.exit_code
    torch.distributed.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(os.environ["RANK"])))
