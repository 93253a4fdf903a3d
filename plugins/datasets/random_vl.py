"""Random words with random pictures."""

import io
import math
from dataclasses import replace
from random import Random
from typing import Literal

from evalkit.plugin import Context, Image, Message, Turn, option

from .random_text import RandomText


class RandomVision(RandomText):
    """Random words and drawn images, whose tokens come on top of the length."""

    image_width: int = option(224, "In pixels.", minimum=1, maximum=8192)
    image_height: int = option(224, "In pixels.", minimum=1, maximum=8192)
    image_num: int = option(1, "Images in each request.", minimum=1, maximum=256)
    image_format: Literal["RGB", "RGBA", "L"] = option("RGB", "The colour mode of the PNG.")
    image_patch_size: int = option(
        28, "Pixels to a token's side, to estimate with if the server reports no usage.", minimum=1
    )

    def finished(self, turn: Turn, context: Context) -> Turn:
        patches = math.ceil(self.image_width / self.image_patch_size) * math.ceil(
            self.image_height / self.image_patch_size
        )
        images = [Image(self._draw(context.text_random), tokens=patches) for _ in range(self.image_num)]
        return replace(turn, prompt=[Message("user", [turn.messages[0].text, *images])])

    def _draw(self, random: Random) -> bytes:
        """Return shapes on blotches of colour, which give a PNG of about a photograph's size."""
        import PIL.Image
        import PIL.ImageDraw

        width, height = self.image_width, self.image_height
        coarse = (math.ceil(width / 8), math.ceil(height / 8))
        blotches = PIL.Image.frombytes("RGB", coarse, random.randbytes(3 * coarse[0] * coarse[1]))
        picture = blotches.resize((width, height), PIL.Image.Resampling.BILINEAR)
        pen = PIL.ImageDraw.Draw(picture)
        for _ in range(random.randint(1, 5)):
            left, top = random.randrange(width), random.randrange(height)
            box = (left, top, left + random.randint(0, width // 3), top + random.randint(0, height // 3))
            random.choice([pen.rectangle, pen.ellipse])(box, fill=tuple(random.randbytes(3)))
        file = io.BytesIO()
        picture.convert(self.image_format).save(file, "PNG", compress_level=1)
        return file.getvalue()
