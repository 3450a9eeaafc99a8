"""Pictures of built-in environments, drawn in their own coordinates."""

from collections.abc import Sequence

import numpy as np

from ..errors import import_extra

Point = Sequence[float]
BLUE, RED, GREEN, GREY, DARK = "#3b6fd4", "#d9534f", "#3fa45b", "#9aa0a6", "#30343a"
PIXELS = 320
OVERSAMPLING = 2  # Pillow does not smooth edges


class Canvas:
    """A square of the plane, `reach` to each side of `centre`, with y upwards."""

    def __init__(self, reach: float, centre: Point = (0.0, 0.0)) -> None:
        size = PIXELS * OVERSAMPLING
        self._image = import_extra("PIL.Image", "pillow", "Drawing").new("RGB", (size, size), "white")
        self._pen = import_extra("PIL.ImageDraw", "pillow", "Drawing").Draw(self._image)
        self._left, self._top, self._scale = centre[0] - reach, centre[1] + reach, size / (2 * reach)

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        (x, y), pixels = self._pixel(centre), radius * self._scale
        self._pen.ellipse((x - pixels, y - pixels, x + pixels, y + pixels), fill=colour)

    def line(self, points: Sequence[Point], width: float, colour: str) -> None:
        self._pen.line([self._pixel(point) for point in points], colour, round(width * self._scale), "curve")

    def text(self, corner: Point, words: str, colour: str) -> None:
        self._pen.text(self._pixel(corner), words, colour, font_size=13 * OVERSAMPLING)

    def picture(self, rgb: np.ndarray, top_left: Point, bottom_right: Point) -> None:
        """Bytes [height, width, 3], stretched over the box without smoothing."""
        image = import_extra("PIL.Image", "pillow", "Drawing")
        (left, top), (right, bottom) = (map(round, self._pixel(corner)) for corner in (top_left, bottom_right))
        self._image.paste(image.fromarray(rgb).resize((right - left, bottom - top), image.NEAREST), (left, top))

    def frame(self) -> np.ndarray:
        """RGB bytes, [height, width, 3]."""
        return np.array(self._image.reduce(OVERSAMPLING))

    def _pixel(self, point: Point) -> tuple[float, float]:
        return (point[0] - self._left) * self._scale, (self._top - point[1]) * self._scale
