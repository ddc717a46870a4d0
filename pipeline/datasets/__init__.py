"""Work on stored runs: curate, export, import, publish and report."""
