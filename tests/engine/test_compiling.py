import pytest
import torch

import halfstep as api
from halfstep.engine.freezing import Stage
from tests.small_models import Toy, make_updater, toy_batch
from tests.support import assert_identical, assert_same_run, checkpoint_of


def test_a_compiled_run_resumes_exactly_across_an_unfreeze(halfstep):
    batch = toy_batch(8)
    samples = [{name: each[at] for name, each in batch.items()} for at in range(8)]
    keys = (
        "compile=true",
        "batch_size=4",
        "epochs=3",
        "freeze=backbone",
        "freeze.until_epoch=2",
        "plots=false",
        "device=cpu",
        "resume=auto",
    )
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    api.fit(Toy(dropout=0.2), samples, None, *keys, "run_dir=unbroken")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 2  # frozen, and not
    for stop in (3, "null"):
        torch.compiler.reset()
        api.fit(Toy(dropout=0.2), samples, None, *keys, "run_dir=broken", f"stop_after={stop}")
    assert_same_run("broken", "unbroken")


def test_where_compiling_fails_the_run_goes_on_without_it(monkeypatch, messages):
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, **__: 1 / 0)
    eager, failing = (
        make_updater(Toy(), compile=mode, stages=[Stage(["backbone"], 1)]) for mode in (False, True)
    )
    for step in range(2):
        assert failing.update(toy_batch(8), step) == eager.update(toy_batch(8), step)
    assert_identical(failing.model.state_dict(), eager.model.state_dict())
    assert messages.text.count("Compiling failed") == 1


def test_the_models_own_error_is_not_taken_for_the_compilers():
    with pytest.raises(KeyError):
        make_updater(Toy(), compile=True).update({"z": torch.ones(2)}, 0)


def test_auto_is_resolved_once_and_saved(halfstep):
    halfstep.train("run_dir=run", "stop_after=1")
    assert checkpoint_of("run")["config"]["compile"] is False
