"""The settings of `submit-jobs` and the tasks beside it."""

from msgspec import Struct

from fabci.config.notations import Count, Duration, FilePath, Text, Words


class Submit(Struct, frozen=True):
    specs: list[Text] = []
    """Recipes, or easyconfig files. Empty means the settings' project."""
    robot: list[FilePath] = []
    options: Words = []
    """For `build`, or for `eb`."""
    force: bool = False
    retain_all_deps: bool = False
    cores: Count | None = None
    walltime: Duration | None = None
    output_dir: FilePath | None = None
    prepare: bool = True
    pre_create_installdir: bool = True
    command: Text | None = None
    template: Text | None = None
