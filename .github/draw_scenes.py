"""Draws seeded images for the sample models into a folder: draw_scenes.py FOLDER."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from quantrt.demo.scenes import make_scene

folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
folder.mkdir(parents=True, exist_ok=True)
for index in range(64):
    Image.fromarray(make_scene(rng).rgb).save(folder / f"{index:02}.png")
