"""One task's builds. Each is made when first needed, and one that failed is not tried again."""

import contextlib
from collections.abc import Iterator

from fabci.context.context import Context
from fabci.context.recorder import Reported
from fabci.suites.ucx.catalogue import Configuration
from fabci.suites.ucx.installation import Installation, build_ucx, check_given, given_installation


class Builds:
    def __init__(self, context: Context) -> None:
        self._context = context
        check_given(context)
        self._made: dict[str, Installation] = {}
        self._with_gtest: set[str] = set()
        self._failed: dict[str, Reported] = {}

    def get(self, wanted: Configuration, *, with_gtest: bool) -> Installation:
        prefix = self._context.settings.ucx.prefix
        mode = "given" if prefix else wanted.mode
        if prefix and mode not in self._made:
            self._made[mode] = given_installation(self._context, prefix)
        if mode not in self._made:
            with self._once(mode):
                self._made[mode] = build_ucx(self._context, mode, wanted.env, wanted.compiler)
        if with_gtest and mode not in self._with_gtest:
            with self._once(f"{mode} gtest"):
                self._made[mode].make_gtest(self._context)
            self._with_gtest.add(mode)
        return self._made[mode]

    @contextlib.contextmanager
    def _once(self, what: str) -> Iterator[None]:
        if what in self._failed:
            raise self._failed[what]
        try:
            yield
        except Reported as failure:
            self._failed[what] = failure
            raise
