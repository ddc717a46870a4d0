"""`rollmill cancel`."""

from dataclasses import asdict

from rollmill.flows.display import Block, CommandOutput, shell_path
from rollmill.flows.options import Command, argument


class CancelCommand(Command):
    """Cancel a run's batches at the provider, and keep what has finished."""

    command = "cancel"
    examples = ("runs/answers",)
    has_json = True

    run: str = argument("RUN", "a run folder, whose own command has been stopped")

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.run.cancel import cancel_batches
        from rollmill.pipeline.store.folder import RunFolder

        folder = RunFolder.existing(self.run)
        done, run = cancel_batches(folder), shell_path(folder.path)
        text = f"Batches cancelled or collected: {done.batches:,}. Groups stored: {done.stored:,}."
        if done.unfinished:
            text += f" Groups whose replies are kept for the next start: {done.unfinished:,}."
        blocks: list[Block] = [
            text if any(asdict(done).values()) else f"{run} has no batches running.",
            f"The run's own command with --out {run} goes on from here.",
        ]
        return CommandOutput(blocks, asdict(done), out=folder.path)
