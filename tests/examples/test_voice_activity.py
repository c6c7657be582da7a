import wave

import numpy as np
import onnxruntime
import pytest

from examples import voice_activity
from examples.voice_activity import RATE

VOWELS = np.array(
    [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480), (300, 870, 2240)]
)


def babble(pitch):
    """A second of a voice that glides through five vowels: harmonics, shaped by three formants."""
    time = np.arange(RATE) / RATE
    frequency = pitch * (1.15 - 0.3 * time + 0.06 * np.sin(2 * np.pi * 3 * time))
    harmonics = np.arange(1, 30)[:, None]
    gains = 1 / harmonics
    for track in VOWELS.T:
        formant = np.interp(time, np.linspace(0, 1, len(track)), track)
        ratio = harmonics * frequency / formant
        gains = gains / np.hypot(1 - ratio**2, ratio * 100 / formant)
    voice = (gains * np.sin(2 * np.pi * harmonics * np.cumsum(frequency) / RATE)).sum(axis=0)
    return 0.5 * voice / np.abs(voice).max() * np.abs(np.sin(4 * np.pi * time)) ** 0.5


def write_wav(path, samples, rate=RATE):
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


def alone_on_onnxruntime(session, samples):
    state, before = np.zeros((2, 1, 128), np.float32), np.zeros(64, np.float32)
    for new in np.pad(samples, (0, -len(samples) % 512)).reshape(-1, 512):
        feeds = {"input": np.concatenate([before, new])[None], "state": state, "sr": np.array(RATE)}
        (output, state), before = session.run(["output", "stateN"], feeds), new[-64:]
        yield output.item()


def test_speech_starts_at_one_threshold_and_ends_at_the_other():
    assert list(voice_activity.stretches([0.4, 0.6, 0.4, 0.1, 0.9])) == [(0.032, 0.096), (0.128, 0.16)]


@pytest.mark.models
async def test_each_of_many_callers_hears_its_own_file(tmp_path, models_folder, capsys):
    starts = {}
    for number in range(12):
        samples, start = np.random.default_rng(number).normal(0, 0.002, 3 * RATE), number * RATE // 8
        samples[start : start + RATE] += babble(pitch=110 + 5 * number)
        starts[write_wav(tmp_path / f"{number}.wav", samples)] = start / RATE
    quiet, wrong = (write_wav(tmp_path / f"{rate}.wav", np.zeros(rate), rate) for rate in (RATE, 44100))
    heard = await voice_activity.main([wrong, quiet, *starts], models_folder)

    printed = capsys.readouterr().out
    assert f"{wrong}: skipped" in printed and f"{quiet}: no speech" in printed
    session = onnxruntime.InferenceSession(models_folder / "silero_vad.onnx")
    for path, start in starts.items():
        expected = list(alone_on_onnxruntime(session, voice_activity.read_wav(path)))
        np.testing.assert_allclose(heard[path], expected, atol=1e-3)
        spans = np.array(list(voice_activity.stretches(heard[path])))
        assert start - 0.05 <= spans.min() < spans.max() <= start + 1.3
