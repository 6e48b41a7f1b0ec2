"""The tests that count as marked `slow`, because `make test` has no time for them.

Most tests that take over a second of CPU are here. `make test` keeps the main scenario of each
feature, whatever it costs. A name stands for every test whose id starts with it.
"""

SLOW = {
    "analysis/test_ab.py": (
        "test_a_signal_keeps_the_rounds_so_far",
        "test_an_undecided_last_digit_is_no_slowdown",
    ),
    "analysis/test_bisect.py": (
        "test_a_commit_that_lacks_the_test_is_not_blamed_for_its_failure",
        "test_a_signal_keeps_what_was_found",
        "test_a_skip_next_to_the_culprit_leaves_candidates",
        "test_a_test_that_the_bad_commit_lacks_leads_to_its_removal",
    ),
    "analysis/test_bisect_search.py": (
        "test_any_graph_gives_the_culprit_or_a_list_that_holds_it",
        "test_runs_that_mislead_do_not_lead_to_the_wrong_commit",
    ),
    "analysis/test_compare_runs.py": (
        "test_a_job_that_was_held_back_on_main_can_still_lose_its_suite",
        "test_what_a_run_was_not_asked_for_is_not_lost",
    ),
    "analysis/test_statistics.py": (
        "test_few_false_alarms_and_most_slowdowns_are_caught[10-",
        "test_few_false_alarms_and_most_slowdowns_are_caught[20-",
        "test_much_noise_costs_detection_and_not_false_alarms",
    ),
    "builds/test_delivery.py": (
        "test_a_host_of_another_platform_builds_for_itself_once",
        "test_a_prefix_is_copied_past_a_stale_one_and_the_copy_goes",
    ),
    "builds/test_make.py": ("test_a_flag_takes_a_variable_or_its_default_into_the_key",),
    "builds/test_recipes.py": (
        "test_a_cmake_recipe_is_built_against_its_needs_and_follows_their_changes",
    ),
    "builds/test_sources.py": (
        "test_refs_and_pull_requests_leave_the_repository_alone",
        "test_the_checkout_around_the_working_directory_is_built_and_left_as_it_was",
    ),
    "cloud/test_install_hosts.py": ("test_hosts_reach_each_other_and_keep_their_own_keys",),
    "cloud/test_launch.py": (
        "test_a_group_is_deleted_once_it_is_no_longer_in_use",
        "test_sixteen_minutes_of_shutting_down_are_survived",
    ),
    "cloud/test_pipelines.py": (
        "test_a_pipeline_that_is_ended_leaves_no_instance",
        "test_instances_are_ordinary_hosts_for_separate_calls",
    ),
    "cloud/test_tasks.py": (
        "test_a_chain_keeps_its_instances_whatever_happens_to_out",
        "test_a_running_chain_keeps_its_hold_and_what_it_holds",
        "test_another_containers_ledger_protects_its_instances_until_they_expire",
        "test_expired_instances_are_no_hosts_and_cleanup_removes_them",
        "test_instances_that_are_gone_but_still_in_their_file_hold_nothing_up",
        "test_no_fault_at_any_call_leaves_anything_after_cleanup",
        "test_on_exit_goes_on_after_a_step_fails_and_keeps_the_code",
        "test_on_exit_runs_when_a_chain_fails",
        "test_removing_a_part_does_not_make_a_leak_kept",
        "test_the_makefile_runs_on_exit_after_a_recipe_fails",
        "test_the_scripts_variables_work",
        "test_without_a_ledger_cleanup_removes_only_our_own_that_has_expired",
    ),
    "execution/test_hosts.py": (
        "test_more_ranks_than_sshd_takes_sessions_or_logins",
        "test_remote_processes_end_and_their_namesake_survives[2]",
        "test_remote_processes_end_and_their_namesake_survives[timeout]",
    ),
    "execution/test_pairs.py": ("test_separate_runs_never_share_a_port",),
    "analysis/history/test_origin.py": ("test_another_ref_is_not_the_branch_that_is_checked_out",),
    "analysis/history/test_recording.py": (
        "test_a_history_that_cannot_be_written_or_grow_is_a_warning",
        "test_concurrent_writers_lose_nothing",
        "test_it_stays_within_its_age_and_size_and_keeps_the_baseline",
    ),
    "logs/test_xml.py": ("test_files_joined_together_or_on_one_long_line",),
    "machine/test_probes.py": (
        "test_a_real_module_loads_and_unloads[Lmod-",
        "test_a_real_module_loads_and_unloads[Environment Modules-dev/latest",
        "test_a_real_module_loads_and_unloads[Environment Modules-dev/tool/1",
        "test_the_tasks_on_a_node_with_infiniband",
    ),
    "pipelines/test_local.py": (
        "test_a_newer_run_supersedes_the_older",
        "test_a_site_tests_this_checkout_and_one_that_is_down_is_65",
        "test_without_jobs_the_plan_is_the_matrix_that_nox_lists",
    ),
    "pipelines/test_on_slurm.py": (
        "test_a_detached_pipeline_runs_by_itself_and_is_collected_later",
        "test_a_job_that_is_cancelled_from_outside",
        "test_ctrl_c",
        "test_resume_submits_no_job_twice",
        "test_without_fabci_a_job_keeps_its_time_and_its_report_stops_its_dependents",
    ),
    "pipelines/test_resuming.py": (
        "test_a_job_that_runs_again_repeats_only_its_failed_cases[rerun-failed]",
        "test_a_later_ci_build_reruns_the_steps_and_only_the_failed_cases",
        "test_an_edited_job_starts_over_and_so_do_those_below_it",
    ),
    "pipelines/test_submitting.py": ("test_the_output_directory_may_exist_below_a_read_only_one",),
    "config/test_settings.py": ("test_any_value_loads_or_names_the_file",),
    "reports/test_html.py": ("test_a_huge_suite_crowds_out_neither_failures_nor_small_suites",),
    "reports/test_html_changes.py": ("test_shifts_keep_to_the_budget_and_failures_keep_theirs",),
    "results/test_breaking_off.py": ("test_a_task_that_is_ended_while_it_waits_for_a_build",),
    "suites/middleware/test_commands.py": (
        "test_dmabuf_output",
        "test_mpichs_lists_for_each_change_and_weekly",
    ),
    "suites/test_attempts.py": (
        "test_a_rerun_compares_after_the_tasks_that_waited",
        "test_rerun_failed_goes_on_with_the_cells_that_nox_never_reached",
        "test_rerun_failed_goes_on_with_the_tasks_that_a_chain_never_reached",
        "test_rerun_failed_takes_each_failed_case_in_its_own_cell",
    ),
    "suites/test_fabtests_real.py": (
        "test_concurrent_runs_do_not_collide_on_fixed_ports_or_names",
        "test_providers_and_options[--provider tcp;ofi_rxm]",
        "test_providers_and_options[--provider sockets]",
        "test_providers_and_options[--provider udp --util",
        "test_providers_and_options[--provider shm --oob]",
        "test_providers_and_options[--server-interface",
        "test_the_hang_on_shm_is_reported_and_can_be_marked_as_known",
    ),
    "suites/test_fabtests_rules.py": (
        "test_the_providers_excludes_apply_unless_the_user_gives_others",
    ),
    "suites/test_gtest.py": (
        "test_each_test_runs_on_one_worker_whatever_their_histories",
        "test_valgrind_charges_an_error_to_its_test_and_fails_on_a_leak",
    ),
    "suites/test_gtest_hosts.py": (
        "test_a_crash_and_a_hang_have_stacks_where_the_directory_is_not_shared",
        "test_a_lost_host_fails_no_test",
    ),
    "suites/test_multinode.py": ("test_real_ranks_on_two_hosts",),
    "suites/test_pytest_runner.py": (
        "test_a_pair_runs_on_two_hosts_that_get_a_copy_of_the_build",
        "test_a_run_without_a_failed_test_can_still_fail",
        "test_ctrl_c_keeps_what_had_finished",
        "test_values_arrive_as_text_and_a_failure_stops_the_run",
    ),
    "suites/test_upstream_runner.py": (
        "test_a_signal_keeps_what_the_script_had_done",
        "test_both_runners_give_the_same_cases_and_a_bystander_survives",
    ),
    "suites/ucx/test_builds.py": (
        "test_a_configuration_is_built_once_and_its_gtest_only_when_needed",
    ),
    "suites/ucx/test_commands.py": ("test_the_seed_decides_the_order_of_a_batch",),
    "suites/ucx/test_debian.py": (
        "test_a_ci_build_that_asks_for_no_tests_says_so",
        "test_a_failure_hides_no_later_suite_and_says_how_to_reproduce_it",
        "test_a_suite_passes[run-client",
        "test_a_suite_passes[run-ucp",
        "test_a_suite_passes[test-env",
        "test_each_suite_of_run_tests_goes_to_one_worker_and_one_mode",
        "test_error_emulation_fails_if_nobody_dies",
        "test_what_is_missing_is_a_skip_or_on_request_an_error",
    ),
    "suites/ucx/test_hosts.py": ("test_what_a_copy_of_the_tree_cannot_do_is_a_skip",),
    "tasks/test_script_functions.py": (
        "test_a_node_with_gpus_and_an_rdma_device",
        "test_a_program_that_ends_well_fails_by_what_it_prints",
        "test_the_runs_of_gtest",
        "test_the_small_programs",
    ),
    "test_adoption_completion.py": ("test_tab_completes_tasks_flags_and_files",),
    "test_adoption_init.py": (
        "test_another_project_is_built_and_checked",
        "test_libfabric",
        "test_make_check_tells_every_result_and_no_test_is_no_pass",
    ),
    "test_adoption_install.py": (
        "test_the_installed_copy_finds_its_pipelines_and_programs",
        "test_the_installed_copy_runs_a_job_a_pipeline_and_init[git]",
    ),
    "test_ci_recipes.py": (
        "test_a_build_is_not_taken_to_a_checkout_in_another_place",
        "test_a_cancelled_run_ends_whether_or_not_the_signal_reaches_it",
        "test_a_nox_that_fails_after_a_green_run_fails_the_cell",
        "test_a_recipe_passes_fails_or_is_unstable_and_hands_on_what_it_learned",
        "test_a_ucx_cell_runs_its_tests_on_jenkins_and_checks_no_timings",
        "test_session_names_are_text_and_no_two_share_a_cell",
        "test_the_last_attempt_of_a_job_is_the_one_that_is_kept",
    ),
    "test_lab.py": (
        "test_a_cut_host_is_silent_until_it_is_mended",
        "test_another_user_than_root_gets_hosts_on_loopback",
        "test_hosts_in_namespaces_share_only_files",
        "test_up_again_prints_the_same_lines_unless_the_shape_differs",
    ),
    "test_limits.py": ("test_a_log_without_end_or_packed_small_is_no_pass",),
    "test_manual.py": ("test_the_references_do_not_depend_on_the_machine",),
    "test_manual_commands.py": (
        "test_the_tutorial",
        "test_the_readme[inv run-gtest]",
        "test_the_readme[inv ucx.run-tests]",
    ),
    "test_sessions.py": (
        "test_a_signal_to_nox_ends_its_cells[2-",
        "test_cells_that_bad_usage_kept_from_running_are_no_pass",
        "test_parallel_cells_share_six_builds_and_merge_into_one_report",
    ),
}
