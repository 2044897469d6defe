"""Real processes, joined by `jax.distributed` on loopback."""

import multiprocessing

import pytest
import two_processes
from support import assert_close
from two_processes import Job, launch, relative_difference


@pytest.mark.slow
@pytest.mark.stock_xla
def test_a_run_resumes_on_fewer_devices_to_the_same_result(tmp_path):
    whole, resumed = two_processes.train_and_resume(tmp_path)
    assert whole.accuracy > 0.9
    # Sums run in another order, which can move a bfloat16 gradient by one place.
    assert relative_difference(resumed.weight_change, whole.weight_change) < 1e-3
    assert_close(resumed.running_var, whole.running_var, 1e-3)


@pytest.mark.slow
@pytest.mark.stock_xla
def test_a_process_that_fails_ends_the_job(tmp_path, capfd):
    with pytest.raises(RuntimeError, match="ended with status"):
        launch(Job(tmp_path, 1, resumes=True))
    assert "FileNotFoundError" in capfd.readouterr().err
    assert not multiprocessing.active_children()


def test_a_job_that_runs_out_of_time_is_stopped(tmp_path):
    with pytest.raises(TimeoutError):
        launch(Job(tmp_path, 1, resumes=False), timeout=0.1)
    assert not multiprocessing.active_children()
