"""What one test of a program may use."""

from pydantic import PositiveFloat, PositiveInt

from rollmill.pipeline.recipe.section import RecipeSection


class Limits(RecipeSection):
    time_s: PositiveFloat = 6
    """Time spent computing or sleeping. Waiting for a busy CPU does not count."""
    memory_mb: PositiveInt = 1024
    """The resident memory of all processes, and each one's address space less threads' stacks."""
    processes: PositiveInt = 16
    """Processes and threads at once."""
    disk_mb: PositiveInt = 32
    """The size of /tmp, and of /dev/shm."""
    output_mb: PositiveInt = 16
    """Standard output and standard error together."""
