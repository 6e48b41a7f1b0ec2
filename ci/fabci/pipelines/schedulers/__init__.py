"""What runs the jobs of a pipeline: this machine, a site, Slurm or PBS."""
