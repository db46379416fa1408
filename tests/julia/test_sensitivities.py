"""Steady states and forward mode are transformations of the graph, so Julia runs them too."""

import pytest
import test_gradients
import test_steady

pytestmark = pytest.mark.julia

test_steady_ensemble = test_steady.test_ensemble
test_steady_structures = test_steady.test_structured_states
test_steady_failure = test_steady.test_one_failure_leaves_the_others
test_dose_time = test_gradients.test_a_dose_time_held_in_p
test_terminating_event = test_gradients.test_the_state_at_a_terminating_event
test_switch_on_the_state = test_gradients.test_a_tank_that_runs_dry_forgets_how_full_it_was
test_switch_on_time = test_gradients.test_effects_that_change_p_beside_switches
test_steady_gradient = test_gradients.test_a_steady_state_that_depends_on_the_start
