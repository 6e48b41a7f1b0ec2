"""Remote hosts, reached through the system's OpenSSH or through Slurm's srun.

A host needs only a POSIX shell. All that runs there besides the command is remote.sh, which is sent
with each session. This package may import the rest of `execution`.
"""
