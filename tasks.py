"""fabci's tasks, for `inv`."""

from fabci.tasks import namespace

__all__ = ["namespace"]
