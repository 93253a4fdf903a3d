"""The start-up check of Apple's GPU, with other devices standing in for it."""

import pytest
import torch

from evalkit_server.engine import devices
from evalkit_server.generation import StartError

pytestmark = pytest.mark.slow


@pytest.fixture
def apple(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


def test_a_sound_gpu_is_picked(apple, monkeypatch):
    trial = devices._trial
    monkeypatch.setattr(devices, "_trial", lambda _: trial(torch.device("cpu")))
    assert devices.pick_device("auto").type == "mps"


@pytest.mark.parametrize("wrong", range(3))
def test_one_that_computes_otherwise_is_passed_over(apple, monkeypatch, caplog, wrong):
    results = devices._trial(torch.device("cpu"))
    spoiled = [result * 1.01 if place == wrong else result for place, result in enumerate(results)]
    monkeypatch.setattr(devices, "_trial", lambda device: spoiled if device.type == "mps" else results)
    assert devices.pick_device("auto").type == "cpu"
    assert "its results differ from the CPU's" in caplog.text
    with pytest.raises(StartError, match="Use --device cpu"):
        devices.pick_device("mps")


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="it relies on this torch having no such device")
def test_so_is_one_that_raises_an_error(apple, caplog):
    assert devices.pick_device("auto").type == "cpu"
    assert "fails the start-up check" in caplog.text
