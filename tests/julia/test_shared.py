"""The suite that both engines run: the built-in engine's tests of behaviour, here on Julia."""

import pytest
import test_constraints
import test_ensembles
import test_events
import test_levels
import test_methods
import test_narrow
import test_noise
import test_rest
import test_saving
import test_scales
import test_schedules
import test_sliding
import test_stepping

pytestmark = pytest.mark.julia

SHARED = {
    test_stepping: """
        the_error_follows_the_tolerance fixed_steps_end_exactly_at_the_end
        f_is_never_evaluated_beyond_the_end reverse_time an_empty_span_gives_the_initial_state
        dtmax_and_the_first_dt tstops_are_stepped_onto dtmin tolerances_per_component
        a_non_finite_stage_only_rejects_the_step precision a_smooth_pulse_after_a_long_calm
        a_jump_at_a_threshold_in_the_state a_jump_in_the_state_with_a_stiff_method
        a_state_that_slides_along_a_jump""",
    test_saving: """
        saved_times every_step_together_with_saveat saving_does_not_change_the_steps
        interpolation_is_as_good_as_the_solve_whatever_was_saved save_idxs_count_from_one
        shapes_of_one_solution what_an_ensemble_saves_by_default ragged_results_are_padded
        each_trajectory_has_its_own_span solutions_and_jitted_problems_pickle""",
    test_ensembles: """
        ways_to_write_prob_func prob_func_may_change_only_some_trajectories named_columns
        failures_get_a_code_and_nan_and_disturb_no_one a_failed_end_point_is_nan
        each_solve_traces_afresh_and_jit_does_not""",
    test_events: """
        impact_times_of_a_bouncing_ball a_ball_that_bounces_infinitely_often_ends_with_a_code
        a_ball_that_starts_on_the_floor two_crossings_within_one_step
        each_direction_has_its_own_effect crossings_at_the_same_time_both_fire terminate
        first_passage_of_an_sde a_dose_that_sets_the_time_of_the_next
        a_crossing_beside_the_edge_of_its_conditions_domain
        the_crossings_of_an_oscillation_that_dies_away
        a_root_within_rounding_of_where_a_logarithm_ends
        an_effect_changes_p_under_a_condition a_discrete_callback_at_tstops
        preset_times_fire_each_once_even_when_equal_or_at_the_ends save_positions
        callbacks_at_one_time_fire_in_the_given_order
        an_effect_on_a_dae_is_followed_by_its_constraint an_effect_that_gives_nan_fails""",
    test_rest: """
        a_discrete_condition_on_time_needs_no_stops a_save_at_a_dose_is_before_it
        the_last_row_is_the_terminating_event""",
    test_methods: """
        the_default_solves_the_oregonator the_default_solves_a_sweep_from_mild_to_stiff
        saves_between_long_stiff_steps_are_accurate an_infinite_derivative_at_the_start
        a_singular_mass_matrix_with_no_zero_row an_invertible_mass_matrix
        a_guess_finds_the_free_drug_and_not_a_negative_root a_guess_of_the_wrong_sign
        a_titration_keeps_to_the_positive_root a_diode_from_a_guess_of_zero
        mass_matrices_that_cannot_be_solved published_stiff_problems""",
    test_noise: """
        strong_order noise_that_switches_on_in_time the_seed_and_the_index_fix_a_path
        interpolation_follows_the_path_that_was_saved no_path_leaps_a_pole_that_repels""",
    test_sliding: "static_friction_holds_in_a_band_of_any_width",
    test_narrow: """
        a_window_between_two_states a_train_of_pulses a_log_normal_input_after_a_lag""",
    test_scales: """
        a_trace_product_in_any_units a_component_that_sinks_and_grows_back
        growing_back_from_underflow_fails a_dip_beyond_the_range_of_float32
        bdf_does_not_drift_at_a_loose_tolerance what_is_truly_zero_costs_little
        residue_is_no_growing_mode_and_no_stall""",
}

for module, names in SHARED.items():
    globals().update({f"test_{x}": getattr(module, f"test_{x}") for x in names.split()})
for module in test_constraints, test_levels, test_schedules:
    globals().update({k: x for k, x in vars(module).items() if k.startswith("test_")})
TestSmallStatesAreRightByDefault = test_stepping.TestSmallStatesAreRightByDefault
