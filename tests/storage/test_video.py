import numpy as np
import pytest
from PIL import Image, ImageSequence

from upswing.storage.video import write_video


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("suffix", [".gif", ".mp4"])
def test_frames_that_change_size_are_shown_whole(suffix, tmp_path):
    wide = np.zeros((32, 128, 3), np.uint8)
    wide[:, 64:] = 255
    path, frames = tmp_path / f"video{suffix}", [np.full((32, 32, 3), 128, np.uint8), wide]
    reader = pytest.importorskip("imageio.v2") if suffix == ".mp4" else None
    write_video(path, iter(frames), 10)
    if reader:
        shown = reader.mimread(path)
    else:
        with Image.open(path) as video:
            shown = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(video)]
    # A quarter of its size, the wide frame is 8 rows in the middle, of which the right half is white.
    expected = np.zeros((32, 32), bool)
    expected[12:20, 16:] = True
    assert len(shown) == 2 and np.array_equal(shown[1][..., 0] > 128, expected)
