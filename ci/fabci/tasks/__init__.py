"""fabci's Invoke tasks. A tasks.py needs only `from fabci.tasks import namespace`.

This package declares tasks and their flags, and may import any other. A task imports the code that
does its work when it runs, which keeps `inv --list` fast.
"""

import sys

from invoke.collection import Collection

from fabci.config.tables import SHIPPED_SUITES, import_shipped
from fabci.suites.registry import for_each_suite
from fabci.tasks import (
    ec2,
    history,
    install,
    lab,
    machine,
    pipeline,
    shard,
    submitting,
    trials,
    ucx,
)
from fabci.tasks.adoption import init, make_check, schema
from fabci.tasks.apps import run_client_server_app, run_loopback_app
from fabci.tasks.build_checks import check_build
from fabci.tasks.builds import build, cache_list, cache_prune
from fabci.tasks.coverage import coverage
from fabci.tasks.definition import collection, namespace, register, watch_for_refusal
from fabci.tasks.ec2 import create_instance, on_exit, terminate_instances
from fabci.tasks.fabric import check_fabric
from fabci.tasks.fabtests import run_fabtests
from fabci.tasks.hosts import run_multinode, test_ssh
from fabci.tasks.housekeeping import cleanup, doctor
from fabci.tasks.logs import junit_xml, parse_fabtests, parse_txt_junit_xml, split_files
from fabci.tasks.middleware import run_middleware, run_mpi_tests
from fabci.tasks.pipeline import run_pipeline, slurm_batch
from fabci.tasks.pipeline_steps import STEPS
from fabci.tasks.plugins import load_plugins_for, task_of
from fabci.tasks.projects import run_ctest, run_meson_tests, run_tests
from fabci.tasks.reports import exit_status, new_report, rerun_failed, summarize
from fabci.tasks.submitting import submit_jobs
from fabci.tasks.ucx import run_gtest

register(
    build,
    check_build,
    check_fabric,
    cleanup,
    coverage,
    create_instance,
    doctor,
    exit_status,
    init,
    junit_xml,
    make_check,
    new_report,
    on_exit,
    parse_fabtests,
    parse_txt_junit_xml,
    rerun_failed,
    run_client_server_app,
    run_ctest,
    run_fabtests,
    run_gtest,
    run_loopback_app,
    run_meson_tests,
    run_middleware,
    run_mpi_tests,
    run_multinode,
    run_pipeline,
    run_tests,
    schema,
    slurm_batch,
    split_files,
    submit_jobs,
    summarize,
    terminate_instances,
    test_ssh,
    *history.TOP_LEVEL,
    *trials.TASKS,
    collection("ec2", *ec2.TASKS, *install.TASKS),
    collection("history", *history.TASKS),
    Collection("cache", cache_list, cache_prune),
    lab.tasks,
    machine.tasks,
    collection("pipeline", *pipeline.TASKS, *submitting.TASKS, *STEPS),
    shard.tasks,
    ucx.tasks,
)
for_each_suite(lambda suite: register(task_of(suite)))
import_shipped(SHIPPED_SUITES)
load_plugins_for(sys.argv)
watch_for_refusal()

__all__ = [
    "build",
    "cache_list",
    "cache_prune",
    "check_build",
    "check_fabric",
    "cleanup",
    "coverage",
    "create_instance",
    "doctor",
    "exit_status",
    "init",
    "junit_xml",
    "make_check",
    "namespace",
    "new_report",
    "on_exit",
    "parse_fabtests",
    "parse_txt_junit_xml",
    "rerun_failed",
    "run_client_server_app",
    "run_ctest",
    "run_fabtests",
    "run_gtest",
    "run_loopback_app",
    "run_meson_tests",
    "run_middleware",
    "run_mpi_tests",
    "run_multinode",
    "run_pipeline",
    "run_tests",
    "schema",
    "slurm_batch",
    "split_files",
    "submit_jobs",
    "summarize",
    "terminate_instances",
    "test_ssh",
]
