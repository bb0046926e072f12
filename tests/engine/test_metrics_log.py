import math

from halfstep.engine.logging.metrics_log import MetricsLog
from tests.support import rows_of, tensorboard_steps


def test_what_a_crash_left_past_the_checkpoint_is_dropped(tmp_path):
    with MetricsLog(tmp_path, 0) as log:
        for step in (1, 2, 3, 4):
            log.write(step, {"loss": step})
    for file in (tmp_path / "metrics.jsonl", *(tmp_path / "tensorboard").iterdir()):
        file.write_bytes(file.read_bytes()[:-5])

    with MetricsLog(tmp_path, 2) as log:
        log.write(2, {"val/ap": 0.5})
        log.write(3, {"loss": math.nan})

    assert rows_of(tmp_path) == [
        {"step": 1, "loss": 1},
        {"step": 2, "loss": 2, "val/ap": 0.5},
        {"step": 3, "loss": None},
    ]
    assert tensorboard_steps(tmp_path) == {"loss": [1, 2, 3], "val/ap": [2]}
