"""Encodes frames as an .mp4 or a .gif. It needs neither torch nor OpenGL."""

from pathlib import Path
from typing import Any

import numpy as np

MAX_FPS = {".mp4": 50, ".gif": 25}


class Encoder:
    """Writes an .mp4 or a .gif in real time, a frame at a time, so that memory does not grow with the episode.

    It takes the frame of every `stride`th step, where the format cannot show them all. Give it a plain file name,
    because ffmpeg and imageio both interpret special characters.
    """

    def __init__(self, path: Path, seconds_per_step: float) -> None:
        self.stride = int(np.ceil(1 / (seconds_per_step * MAX_FPS[path.suffix]) - 1e-6))
        self.path, self._seconds = path, seconds_per_step * self.stride
        if path.suffix == ".gif":
            self._out: Any = path.open("wb")
        else:
            import imageio.v2 as imageio

            self._out = imageio.get_writer(path, fps=1 / self._seconds, macro_block_size=2)

    def add(self, frame: np.ndarray) -> None:
        """Append a [height, width, 3] frame of bytes."""
        if self.path.suffix != ".gif":
            self._out.append_data(frame)
            return
        from PIL import GifImagePlugin, Image

        # Pillow's `save` would hold every frame. Its default palette would lose small things of a rare colour.
        image = Image.fromarray(frame).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
        if not self._out.tell():
            self._out.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
        parts = GifImagePlugin.getdata(image, duration=1000 * self._seconds, include_color_table=True)
        self._out.writelines(parts)
        parts.clear()  # the list belongs to a class, which only the garbage collector frees

    def close(self) -> None:
        """Finish the file."""
        if self.path.suffix == ".gif":
            self._out.write(b";")
        self._out.close()
