import trio

from scripts import draw_trace
from tests.doubles import chain, sample


def test_each_request_gets_a_colour_in_each_panel(tmp_path):
    events = trio.run(draw_trace.record, chain(3), {"x": sample()})
    draw_trace.draw(events, tmp_path / "trace.svg")
    picture = (tmp_path / "trace.svg").read_text()
    assert all(picture.count(f"fill: {colour}") >= 3 for colour in (*draw_trace.COLOURS, draw_trace.URGENT))
