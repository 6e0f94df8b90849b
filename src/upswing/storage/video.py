"""Writing frames as a .gif or an .mp4."""

import itertools
import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from upswing.core.errors import SettingError, import_extra
from upswing.storage.files import replacing

# Browsers slow down a GIF that is any faster.
_FASTEST_GIF = 50


def check_video_path(path: Path) -> None:
    """Raise an error if the format that `path` asks for is unknown or not installed."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise SettingError(f"A video's name must end in .gif or .mp4, and {path} does not.")
    if path.suffix.lower() == ".mp4":
        for module in ("imageio", "imageio_ffmpeg"):
            import_extra(module, "video", "An .mp4")


def write_video(path: Path, frames: Iterator[np.ndarray], rate: float) -> None:
    """Write RGB frames as a video of `rate` frames a second."""
    frames = _of_one_size(frames)
    with replacing(path) as partial:
        if path.suffix.lower() == ".mp4":
            imageio = import_extra("imageio.v2", "video", "An .mp4")
            writer = imageio.get_writer(partial.absolute(), fps=rate, macro_block_size=2)
            with warnings.catch_warnings(), writer:
                # JAX warns of any fork, but this one only starts ffmpeg.
                warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
                for frame in frames:
                    writer.append_data(frame)
            return
        stride = math.ceil(rate / _FASTEST_GIF)
        kept = itertools.islice(frames, None, None, stride)
        images = (Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in kept)
        milliseconds = 10 * round(100 * stride / rate)
        next(images).save(partial, save_all=True, append_images=images, duration=milliseconds, loop=0)


def _of_one_size(frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Scale each frame to fit the size of the first, keeping its proportions and padding it with black."""
    size = None
    for frame in frames:
        own = frame.shape[1], frame.shape[0]
        size = size or own
        yield frame if own == size else np.asarray(ImageOps.pad(Image.fromarray(frame), size, Image.Resampling.BOX))
