"""The commands on stored runs, as Prefect flows."""

from rollmill.flows.commands.curate import CurateCommand
from rollmill.flows.commands.export import ExportCommand
from rollmill.flows.commands.importer import ImportCommand
from rollmill.flows.commands.publish import PublishCommand
from rollmill.flows.commands.report import ReportCommand
from rollmill.flows.orchestration.flow import make_flow

curate = make_flow(CurateCommand, f"{__name__}.curate")
export = make_flow(ExportCommand, f"{__name__}.export")
import_file = make_flow(ImportCommand, f"{__name__}.import_file")
publish = make_flow(PublishCommand, f"{__name__}.publish")
report = make_flow(ReportCommand, f"{__name__}.report")

FLOWS = (curate, export, import_file, publish, report)
