"""The commands that sample and train, as Prefect flows. The run folder holds the state."""

from rollmill.flows.commands.chain import ChainCommand
from rollmill.flows.commands.generate import GenerateCommand
from rollmill.flows.commands.run import RunCommand
from rollmill.flows.commands.train import EvaluateCommand, TrainCommand
from rollmill.flows.orchestration.flow import make_flow

run = make_flow(RunCommand, f"{__name__}.run", recipe="quickstart")
generate = make_flow(GenerateCommand, f"{__name__}.generate", recipe="letter-counting")
chain = make_flow(ChainCommand, f"{__name__}.chain")
train = make_flow(TrainCommand, f"{__name__}.train")
evaluate = make_flow(EvaluateCommand, f"{__name__}.evaluate", recipe="quickstart")
