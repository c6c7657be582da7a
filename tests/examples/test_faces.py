import numpy as np
import pytest
from PIL import Image

from benchmarks.pictures import portrait, scene

pytestmark = pytest.mark.models

SIDE = 300
EYES_AND_MOUTH = SIDE * np.array([(0.42, 0.405), (0.58, 0.405), (0.5, 0.59)])  # where `portrait` paints them


def features(mesh):
    return np.array([mesh[pair].mean(axis=0) for pair in ([33, 133], [362, 263], [13, 14])])


def on_canvas(*lefts):
    picture = Image.new("RGB", (2 * SIDE, SIDE + 40), "gray")
    for left in lefts:
        picture.paste(portrait(SIDE, SIDE, np.random.default_rng(0)), (left, 0))
    return picture


def assert_faces_at(meshes, lefts):
    found = sorted(map(features, meshes), key=lambda points: points[0, 0])
    expected = [EYES_AND_MOUTH + np.array([left, 0]) for left in lefts]
    np.testing.assert_allclose(found, expected, atol=0.03 * SIDE)


async def test_a_folder_of_pictures(tmp_path, models_folder):
    from examples import faces

    on_canvas(0, SIDE).save(tmp_path / "two.png")
    on_canvas(0).crop((0, 0, SIDE, SIDE)).rotate(25).save(tmp_path / "tilted.png")
    scene(SIDE, 2 * SIDE, np.random.default_rng(0)).save(tmp_path / "nobody.png")
    (tmp_path / "notes.txt").write_text("not a picture")
    meshes = await faces.main(tmp_path, tmp_path / "out", models_folder)
    assert {name: len(found) for name, found in meshes.items()} == {
        "nobody.png": 0,
        "tilted.png": 1,
        "two.png": 2,
    }
    assert_faces_at(meshes["two.png"], [0, SIDE])
    cos, sin = np.cos(np.radians(25)), np.sin(np.radians(25))
    turned = (EYES_AND_MOUTH - SIDE / 2) @ [[cos, -sin], [sin, cos]] + SIDE / 2
    np.testing.assert_allclose(features(meshes["tilted.png"][0]), turned, atol=0.03 * SIDE)
    for name, found in meshes.items():
        with Image.open(tmp_path / name) as before, Image.open(tmp_path / "out" / name) as after:
            assert np.array_equal(before, after) == (not found)


async def test_a_video(tmp_path, models_folder):
    import av

    from examples import faces

    lefts = range(0, SIDE, 50)
    with av.open(tmp_path / "walk.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=2 * SIDE, height=SIDE + 40)
        for left in lefts:
            video.mux(stream.encode(av.VideoFrame.from_image(on_canvas(left))))
        video.mux(stream.encode())
    meshes = await faces.main(tmp_path / "walk.mp4", tmp_path / "out", models_folder)
    assert list(meshes) == sorted(path.name for path in (tmp_path / "out").iterdir())
    for found, left in zip(meshes.values(), lefts, strict=True):
        assert_faces_at(found, [left])
