"""The schedulers that run a pipeline's jobs: local processes, Slurm, PBS, and those of plug-ins.

`api` is the interface, `registry` finds a scheduler by name, `script` writes what a batch job runs,
and `recovery` cancels the jobs of a run. A shipped scheduler is the module that has its name. This
package imports nothing else from `pipelines`, and only `model`, `config`, `execution` and `results`
from the rest of fabci.
"""
