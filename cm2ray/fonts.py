"""The fonts of images that show labels. They come from packages, not from the system."""

from functools import cache
from typing import Any

import noto_cjk_sans_jp_regular
from matplotlib import font_manager


@cache
def _register_cjk_font() -> str:
    path = str(noto_cjk_sans_jp_regular.FONT_PATH)
    font_manager.fontManager.addfont(path)
    return font_manager.get_font(path).family_name


def get_label_style() -> dict[Any, object]:
    """Matplotlib settings for literal text, with a fallback for Chinese, Japanese and Korean."""
    return {"text.parse_math": False, "font.family": ["sans-serif", _register_cjk_font()]}
