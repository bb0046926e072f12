import math
import resource

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from halfstep.engine.logging.metrics_log import MetricsLog, write_hyperparameters
from tests.support import rows_of, tensorboard_steps


def read_with_tensorboard(run):
    reader = EventAccumulator(str(run / "tensorboard"), size_guidance={"tensors": 0})
    return reader.Reload()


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
    assert [event.step for event in read_with_tensorboard(tmp_path).Tensors("loss")] == [1, 2, 3]


def test_a_restart_from_step_zero_drops_everything(tmp_path):
    for steps in ((0, 1, 2), (0, 1)):
        with MetricsLog(tmp_path, 0) as log:
            for step in steps:
                log.write(step, {"loss": step})
    assert [row["step"] for row in rows_of(tmp_path)] == [0, 1]
    assert tensorboard_steps(tmp_path) == {"loss": [0, 1]}


def test_a_write_reaches_both_files_before_it_returns(tmp_path):
    with MetricsLog(tmp_path, 0) as log:
        for step in range(1, 20):
            log.write(step, {"loss": 0.5, "lr": 0.1})
            assert tensorboard_steps(tmp_path)["lr"][-1] == rows_of(tmp_path)[-1]["step"] == step


def test_a_full_disk_warns_once_per_log_and_leaves_only_whole_rows(tmp_path, messages):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with MetricsLog(tmp_path, 0) as log:
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
        try:
            for step in range(1, 50):
                log.write(step, {"loss": 0.5})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        log.write(50, {"loss": 0.5})
    assert [row["step"] for row in rows_of(tmp_path)] == [*range(1, 12), 50]
    assert [message.split()[3] for message in messages.messages] == ["TensorBoard", "metrics.jsonl"]


def test_writing_hyperparameters_again_replaces_them(tmp_path):
    for seed in ("0", "1"):
        write_hyperparameters(tmp_path / "tensorboard", {"seed": seed}, {"final/ap": 0.5})
    assert tensorboard_steps(tmp_path) == {metadata.SESSION_START_INFO_TAG: [0], "final/ap": [0]}
    saved = read_with_tensorboard(tmp_path).SummaryMetadata(metadata.SESSION_START_INFO_TAG)
    session = metadata.parse_session_start_info_plugin_data(saved.plugin_data.content)
    assert session.hparams["seed"].string_value == "1"
