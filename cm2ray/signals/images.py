"""Frames from image files: one from each file, or many from a TIFF stack."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from struct import error as StructError
from typing import TYPE_CHECKING

import av
import numpy as np

from cm2ray import storage
from cm2ray.signals.containers import open_media
from cm2ray.signals.decoding import configure_decoder
from cm2ray.signals.pixels import (
    MAX_FRAME_SIZE,
    Orientation,
    convert_to_frame,
    validate_frame,
    validate_frame_size,
)
from cm2ray.signals.spans import UnreadableClipError

if TYPE_CHECKING:
    import tifffile

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".pgm", ".ppm", ".webp", ".exr", *TIFF_SUFFIXES)

_END_MARKERS = {".jpg": b"\xff\xd9", ".jpeg": b"\xff\xd9", ".png": b"IEND\xaeB`\x82"}
_INCOMPLETE = "the image is incomplete or corrupt"


def is_tiff(name: str) -> bool:
    return name.lower().endswith(TIFF_SUFFIXES)


def may_be_incomplete(uri: str, size: int) -> bool:
    """Whether an image lacks its format's end marker. This costs far less than decoding it."""
    marker = _END_MARKERS.get(Path(uri).suffix.lower(), b"")
    if size <= len(marker):
        return True
    return bool(marker) and storage.read_range(uri, size - len(marker), len(marker)) != marker


def read_image(path: str) -> av.VideoFrame:
    if is_tiff(path):
        with open_stack(path) as stack:
            if len(stack) > 1:
                raise UnreadableClipError(f"it is a stack of {len(stack)} frames among images")
            return stack.read_frame(0)
    if path.lower().endswith(".exr"):
        return _read_exr(path)
    with open_media(path) as container:
        for stream in container.streams.video:
            configure_decoder(stream)
            with suppress(av.FFmpegError):
                for frame in container.decode(stream):
                    validate_frame(frame)
                    if not frame.is_corrupt:
                        return frame
            if not stream.cctx.width:
                raise UnreadableClipError(
                    f"{_INCOMPLETE}, or exceeds the limit of {MAX_FRAME_SIZE} per dimension"
                )
    raise UnreadableClipError(_INCOMPLETE)


@contextmanager
def _translate_decoding_errors() -> Iterator[None]:
    """imagecodecs raises a ``RuntimeError`` for each codec. tifffile trusts a file's offsets."""
    try:
        yield
    except (RuntimeError, ValueError, LookupError, StructError) as error:
        raise UnreadableClipError(f"{_INCOMPLETE} ({error})") from None


def _read_exr(path: str) -> av.VideoFrame:
    import imagecodecs

    content = Path(path).read_bytes()
    with _translate_decoding_errors():
        description = imagecodecs.exr_info(content, index=0)
        height, width = description["shape"][:2]
        validate_frame_size(width, height)
        pixels = imagecodecs.exr_decode(content, index=0, planar=False)
    if set(description["channels"]) - {"A"} == set("RGBZ"):
        # A renderer's depth, which follows the colors and the alpha channel.
        pixels = pixels[..., -1]
    return convert_to_frame(_remove_alpha(pixels))


def _remove_alpha(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels
    if pixels.shape[2] > 4:
        raise UnreadableClipError(f"it has {pixels.shape[2]} channels; use gray or RGB")
    return pixels[..., 0] if pixels.shape[2] < 3 else pixels[..., :3]


class TiffStack:
    """The frames of an open TIFF file. Pages of reduced resolution are previews, not frames."""

    def __init__(self, file: tifffile.TiffFile) -> None:
        self._file = file
        self._page_indices = [
            index for index, page in enumerate(file.pages) if not page.aspage().is_reduced
        ]
        self._planes: np.ndarray | None = None
        if not self._page_indices:
            raise UnreadableClipError(_INCOMPLETE)
        first_page = file.pages.first
        validate_frame_size(first_page.imagewidth, first_page.imagelength)
        series = file.series[0]
        if len([length for length in series.shape[: -first_page.ndim] if length > 1]) > 1:
            raise UnreadableClipError(
                f"it is a stack with the axes {series.axes} and the shape {series.shape}; save "
                "each channel or slice as its own stack"
            )
        if series.is_truncated:
            # ImageJ writes a stack over 4 GB as one page, followed by the pixels of all frames.
            self._planes = series.asarray(out="memmap").reshape(-1, *first_page.shape)

    def __len__(self) -> int:
        return len(self._page_indices if self._planes is None else self._planes)

    @property
    def is_truncated(self) -> bool:
        """Whether the last page links to one that the file lacks."""
        tiff = self._file.tiff
        link_offset = self._file.pages.next_page_offset
        if link_offset is None:
            return True
        self._file.filehandle.seek(link_offset)
        return self._file.filehandle.read(tiff.offsetsize) != bytes(tiff.offsetsize)

    def read_frame(self, index: int) -> av.VideoFrame:
        with _translate_decoding_errors():
            page = self._file.pages.get(self._page_indices[index if self._planes is None else 0])
            page = page.aspage()
            validate_frame_size(page.imagewidth, page.imagelength)
            _validate_page_extent(page, self._file.filehandle.size)
            pixels = page.asarray(maxworkers=1) if self._planes is None else self._planes[index]
        if page.axes[0] == "S":
            pixels = np.moveaxis(pixels, 0, -1)
        pixels = _apply_photometric(page, _remove_alpha(pixels))
        orientation = Orientation.from_exif(page.tags.valueof("Orientation", 1))
        return convert_to_frame(orientation.orient_pixels(pixels))


def _validate_page_extent(page: tifffile.TiffPage, file_size: int) -> None:
    """Some codecs return what they can from a strip that is cut off."""
    for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True):
        if not length or offset + length > file_size:
            raise UnreadableClipError(_INCOMPLETE)


def _apply_photometric(page: tifffile.TiffPage, pixels: np.ndarray) -> np.ndarray:
    """Gray or RGB values, from those that the page stores."""
    from tifffile import COMPRESSION, PHOTOMETRIC

    # The JPEG decoder has converted YCbCr already.
    if page.compression == COMPRESSION.JPEG and page.photometric == PHOTOMETRIC.YCBCR:
        return pixels
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return (page.colormap.T[pixels.astype(int)] >> 8).astype(np.uint8)
    if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        raise UnreadableClipError(f"its color model is {page.photometric!r}; use gray or RGB")
    if page.bitspersample > 8:
        return pixels
    pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    return ~pixels if page.photometric == PHOTOMETRIC.MINISWHITE else pixels


@contextmanager
def open_stack(path: str) -> Iterator[TiffStack]:
    import tifffile

    with open(path, "rb") as handle:
        with _translate_decoding_errors():
            stack = TiffStack(tifffile.TiffFile(handle))
        yield stack


def is_stack(uri: str) -> bool:
    """Whether ``uri`` is a TIFF file with several frames."""
    if not is_tiff(uri):
        return False
    with storage.open_for_reading(uri) as path:
        try:
            with open_stack(path) as stack:
                return len(stack) > 1
        except UnreadableClipError:
            # The reader of the clips that have this frame reports it.
            return False
