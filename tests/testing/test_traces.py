import json

import pytest

from trinn.testing.traces import kernel_times


def test_workers_that_share_a_kernel_count_once_and_turns_of_a_loop_count_apart(tmp_path):
    about = {"backend": "cpu", "source": "body", "output": "float32 [1]", "request": 0, "actor": 0, "step": 0}

    def firing(start):
        slices = [
            {"cat": "kernel", "name": "Conv", "ts": ts, "dur": 8, "args": about} for ts in (start, start + 2)
        ]
        return [{"cat": "firing"}, *slices]

    events = [event for start in (0, 100, 200) for event in firing(start)]
    (path := tmp_path / "trace.json").write_text(json.dumps({"trinnFormat": 1, "traceEvents": events}))
    assert kernel_times(path, "cpu") == {("Conv", "body", "float32 [1]"): pytest.approx(10e-6)}
