"""Draws the pictures and the video, and converts them to and from data URLs."""

import base64
import io
import random
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

VIDEO_FPS = 2
VIDEO_FRAMES = 8


def picture(rng: random.Random, width: int, height: int) -> Image.Image:
    """Overlapping shapes under a grain, so that no two patches, or halves of one, are alike.

    Levels stay well inside 0..255: resamplers clip overshoot at different stages, and would
    otherwise differ by more than one level.
    """

    def colour() -> tuple[int, int, int]:
        return rng.randint(56, 200), rng.randint(56, 200), rng.randint(56, 200)

    image = Image.new("RGB", (width, height), colour())
    pen = ImageDraw.Draw(image)
    for _ in range(width * height // 300):
        x, y = rng.randrange(-16, width), rng.randrange(-16, height)
        box = (x, y, x + rng.randint(4, 36), y + rng.randint(4, 36))
        rng.choice((pen.ellipse, pen.rectangle))(box, fill=colour())
    grain = np.random.default_rng(rng.getrandbits(32)).integers(-1, 2, (height, width, 1)) * 24
    return Image.fromarray((np.asarray(image) + grain).astype(np.uint8))


def image_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return _data_url("image/png", buffer.getvalue())


def video_url(frames: list[Image.Image], fps: int = VIDEO_FPS) -> str:
    """An MP4 of PNG-coded RGB frames: lossless, and with no colour conversion to disagree on."""
    import av  # Only the families with video need it.

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clip.mp4"
        options = {"movflags": "faststart", "fflags": "bitexact"}
        with av.open(str(path), "w", options=options) as container:
            stream = container.add_stream("png", rate=fps)
            stream.width, stream.height = frames[0].size
            stream.pix_fmt = "rgb24"
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_image(frame)))
            container.mux(stream.encode())
        url = _data_url("video/mp4", path.read_bytes())
    if not np.array_equal(read_video(url)[0], np.stack(frames)):
        raise RuntimeError("the video did not decode to the frames that were encoded")
    return url


def read_image(url: str) -> Image.Image:
    return Image.open(_payload(url)).convert("RGB")


def read_video(url: str) -> tuple[np.ndarray, float]:
    """Every frame, as [time, height, width, RGB], and the frame rate."""
    import av

    with av.open(_payload(url)) as container:
        stream = container.streams.video[0]
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
        return np.stack(frames), float(stream.average_rate)


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _payload(url: str) -> io.BytesIO:
    return io.BytesIO(base64.b64decode(url.partition(",")[2]))
