"""Tests against the engines' and trainers' own code, which `./dev engines` puts on the path."""

import os

from engine_setup import SETTINGS

os.environ.update(SETTINGS)  # Before any process imports an engine.
